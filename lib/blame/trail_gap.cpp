#include "blame/trail_gap.h"

#include <algorithm>
#include <set>

#include "blame/recorded_trail.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr int64_t kLargestMaskOfLoss = int64_t{1} << 16;

using RecordedTrail = std::map<int, RecordedValue>;

TrailStart within_extent(const Trace& trace, TrailStart start) {
  const Extent extent = trace.extent(start.view.value);
  if (!extent.is_whole()) {
    size_t next = 0;
    for_each_position(trace.layout(start.view), [&](int64_t at) {
      start.classes[next] = extent.contains(at) ? start.classes[next] : 0;
      ++next;
    });
  }
  return start;
}

// The view to start from. For a leaf, it is the one from which the value `reader` was computed.
View view_of(const Trace& trace, int value, int reader) {
  if (!trace.is_leaf(value)) {
    return trace.result_of(value).view;
  }
  const std::span<const View> operands = trace.operands(trace.producer(reader));
  if (const auto operand = std::ranges::find(operands, value, &View::value);
      operand != operands.end()) {
    return *operand;
  }
  const Input* input = input_of(trace, value);
  if (input == nullptr) {
    throw Omitted();
  }
  return input->view;
}

// The elements of the recorded class, NaN before Inf. If there are none it takes any bad ones,
// since the replay's order of arithmetic may give Inf where the recording had NaN.
TrailStart worst_elements(Replay& replay, const View& view, const Counts& recorded) {
  TrailStart alike = start_at(replay, view, recorded.nan > 0 ? kNan : kInf);
  return any(alike.classes) ? alike : start_at(replay, view, kBad);
}

std::set<int> computable_part(const Trace& trace, const RecordedTrail& trail) {
  std::set<int> part;
  for (const auto& [value, entry] : trail) {
    const bool is_explained =
        trace.is_leaf(value) ||
        (!computable_extent(trace, value).is_empty() &&
         std::ranges::all_of(entry.sources, [&](int source) { return part.contains(source); }));
    if (is_explained && !trace.extent(value).is_empty()) {
      part.insert(value);
    }
  }
  return part;
}

// Whether the mask may be 0 wherever the product is bad. Empty if the trace omits the mask.
std::optional<bool> may_cover(Replay& replay, const View& mask, const View& other, int product) {
  const Trace& trace = replay.trace();
  const Result& result = trace.result_of(product);
  const Shape& shape = trace.type(result.view).shape;
  if (!trace.extent(mask.value).is_whole() || !result.recorded ||
      !broadcasts_to(trace.type(mask).shape, shape)) {
    return std::nullopt;
  }
  const Mask zeros = zero_elements(replay.read(mask).broadcast_to(shape));
  if (!trace.extent(other.value).is_whole() || !broadcasts_to(trace.type(other).shape, shape)) {
    return count_marked(zeros) >= result.recorded->bad();
  }
  return std::ranges::equal(classify(replay.read(other).broadcast_to(shape)), zeros,
                            [](uint8_t bad, uint8_t zero) { return bad == 0 || zero != 0; });
}

// Whether the op that makes `value` may be a MaskedProduct. An omitted factor that reaches 1 is as
// often a gate as a mask, so a large one counts only where the op reads a computable value.
bool may_discard(Replay& replay, const GradientFlow& flow, int value, const RecordedValue& entry,
                 bool is_first) {
  const Trace& trace = replay.trace();
  const int op = trace.producer(value);
  if (trace.site(op).phase == Phase::Backward) {
    // If the incoming gradient is bad already, it is not the zero of a selection.
    const auto is_incoming = [&](int source) { return flow.is_incoming(op, source); };
    const auto is_forward = [&](int source) {
      return trace.is_leaf(source) || trace.site(trace.producer(source)).phase != Phase::Backward;
    };
    return std::ranges::none_of(entry.sources, is_incoming) &&
           (is_first || std::ranges::any_of(entry.sources, is_forward));
  }
  const std::span<const View> operands = trace.operands(op);
  if (trace.site(op).phase == Phase::Optimizer || operands.size() != 2) {
    return false;
  }
  const bool is_product = is_plain_product(trace, op);
  if (!is_product && !(is_first && has_node(trace.body(op), Primitive::Dot))) {
    return false;
  }
  for (size_t at = 0; at < operands.size(); ++at) {
    const bool is_small = trace.values[operands[at].value].size <= kLargestMaskOfLoss;
    if (may_be_mask(replay, operands[at].value) &&
        (!is_product ||
         may_cover(replay, operands[at], operands[1 - at], value).value_or(is_first || is_small))) {
      return true;
    }
  }
  return false;
}

// Whether the op may drop bad elements by indexing, a slice or a select. A sum also lowers their
// count, but drops none.
bool may_leave_out(const Trace& trace, const RecordedTrail& trail, int value, int source) {
  const int op = trace.producer(value);
  const auto is_slice = [&](const View& operand) {
    return operand.value == source && trace.layout(operand).size() < trace.values[source].size;
  };
  const auto chooses = [](const Node& node) {
    return node.primitive == Primitive::Select || node.primitive == Primitive::Gather ||
           node.primitive == Primitive::Scatter;
  };
  return std::ranges::any_of(trace.operands(op), is_slice) ||
         (trail.at(value).counts.bad() < trail.at(source).counts.bad() &&
          has_node(trace.body(op), chooses));
}

bool is_same_fault(const Trace& trace, const Event& first, const Event& second) {
  const bool has_leaf = first.kind == Event::Kind::Leaf || second.kind == Event::Kind::Leaf;
  return has_leaf ? first.kind == second.kind : trace.same_call(first.place.op, second.place.op);
}

std::optional<TrailGap::Ambiguity> find_ambiguity(const Trace& trace, const RecordedTrail& trail,
                                                  const std::set<int>& computable) {
  // For each value, up to two different births that it may come from.
  std::map<int, std::vector<const Event*>> births;
  for (const auto& [value, entry] : trail) {
    std::vector<const Event*> own;
    for (const int source : entry.sources) {
      const std::vector<const Event*>& earlier = births[source];
      if (earlier.size() == 2 && !computable.contains(value) &&
          may_leave_out(trace, trail, value, source)) {
        return TrailGap::Ambiguity{trace.producer(value), *earlier[0], *earlier[1]};
      }
      for (const Event* birth : earlier) {
        if (own.empty() || (own.size() == 1 && !is_same_fault(trace, *own[0], *birth))) {
          own.push_back(birth);
        }
      }
    }
    if (own.empty() && entry.event) {
      own.push_back(&*entry.event);
    }
    births[value] = std::move(own);
  }
  return std::nullopt;
}

}  // namespace

TrailStart start_at(Replay& replay, const View& view, Badness wanted) {
  if (replay.trace().extent(view.value).is_empty()) {
    return {view, {}};
  }
  Mask classes = classify(replay.read(view));
  for (uint8_t& element : classes) {
    element &= wanted;
  }
  return within_extent(replay.trace(), {view, std::move(classes)});
}

TrailGap find_trail_gap(Replay& replay, const std::vector<TrailStart>& starts) {
  const Trace& trace = replay.trace();
  std::vector<int> values(starts.size());
  std::ranges::transform(starts, values.begin(), [](const TrailStart& x) { return x.view.value; });
  const RecordedTrail trail = recorded_trail(replay, values);
  const std::set<int> computable = computable_part(trace, trail);

  TrailGap gap;
  gap.ambiguity = find_ambiguity(trace, trail, computable);
  for (const TrailStart& start : starts) {
    if (computable.contains(start.view.value) || (trail.empty() && !start.classes.empty())) {
      gap.starts.push_back(within_extent(trace, start));
    }
  }
  const GradientFlow flow(trace);
  std::set<int> started;
  std::set<int> reached;  // The values in the gap that depend on a start.
  for (const auto& [value, entry] : trail) {
    if (computable.contains(value)) {
      continue;
    }
    if (entry.event && !gap.omitted_birth) {
      gap.omitted_birth = entry.event;
    }
    bool is_first = false;
    for (const int source : entry.sources) {
      is_first = is_first || computable.contains(source);
      if (computable.contains(source) || reached.contains(source)) {
        reached.insert(value);
      }
      if (computable.contains(source) && started.insert(source).second) {
        gap.starts.push_back(
            worst_elements(replay, view_of(trace, source, value), trail.at(source).counts));
      }
    }
    if (is_first && gap.first_op == kNone) {
      gap.first_op = trace.producer(value);
    }
    if (gap.possible_masked_product == kNone && reached.contains(value) &&
        may_discard(replay, flow, value, entry, is_first)) {
      gap.possible_masked_product = trace.producer(value);
    }
  }
  return gap;
}

bool has_bad_beyond_excerpt(Replay& replay, const Event& event) {
  const Trace& trace = replay.trace();
  if (event.kind == Event::Kind::Leaf) {
    return !trace.extent(event.value).is_whole() &&
           count_bad(trace.stored_as(event.value)->tensor).bad() <
               counts_of_leaf(replay, event.value).bad();
  }
  return !trace.extent_of_op(event.place.op).is_whole() &&
         std::ranges::any_of(trace.results(event.place.op), [&](const Result& result) {
           return !result.recorded || count_marked(start_at(replay, result.view, kBad).classes) <
                                          result.recorded->bad();
         });
}

bool is_first_birth(const Replay& replay, const TrailGap& gap, const Event& event) {
  if (!gap.omitted_birth) {
    return true;
  }
  if (is_deliberate(replay, event)) {
    return false;
  }
  const int hidden = gap.omitted_birth->place.op;
  const int op = event.place.op;
  return op <= hidden || (hidden != kNone && replay.trace().same_call(op, hidden));
}

}  // namespace nanhunt
