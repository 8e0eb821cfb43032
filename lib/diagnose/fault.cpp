#include "diagnose/fault.h"

#include <algorithm>

#include "blame/recorded_trail.h"
#include "blame/rows.h"
#include "causes/causes.h"
#include "causes/repairs.h"
#include "session/verdict.h"

namespace nanhunt {
namespace {

constexpr int64_t kPathEnd = 500;

// The first result of the op that holds NaN or Inf, else its first.
OpSummary summarize_bad_result(const Replay& replay, int op) {
  for (const Result& result : replay.trace().results(op)) {
    const std::optional<Counts> counts = replay.known_counts(result.view.value);
    if (counts && counts->bad() > 0) {
      return summarize(replay.trace(), op, *counts, result.view.value);
    }
  }
  return summarize(replay.trace(), op);
}

bool reads_nan(Replay& replay, int op) {
  return replay.has_run() && std::ranges::any_of(replay.operands(op), [&](const Tensor& operand) {
           return replay.backend().scan(operand).nan > 0;
         });
}

int first_reader(const Trace& trace, const Trail& trail, int leaf) {
  if (const auto found = trail.first_reader.find(leaf); found != trail.first_reader.end()) {
    return found->second;
  }
  return first_reader_of(trace, leaf);
}

void locate_at_op(Replay& replay, int op, Finding& finding) {
  const Trace& trace = replay.trace();
  finding.phase = trace.site(op).phase;
  finding.op = summarize_bad_result(replay, op);
  finding.location = finding.op->location;
  finding.stack = trace.stack(op);
  finding.iteration = trace.iteration(op);
  if (const int written = written_op(trace, op); written != op) {
    finding.gradient_of = trace.site(written).name;
  }
}

// Gives the element in the op's own terms, where the bad node has the shape of its result.
void describe_element(Replay& replay, const Event& event, Finding& finding) {
  const Trace& trace = replay.trace();
  const int op = event.place.op;
  const Shape shape = finding.op->type ? finding.op->type->shape : Shape{};
  const bool aligned = finding.op->counts.bad() > 0 && any(event.marks) &&
                       element_count(shape) == whole_size(replay, event);
  const int64_t first =
      aligned ? whole_position(replay, event.place, first_marked(event.marks)) : 0;
  if (aligned) {
    finding.element = unravel(first, shape);
  }
  const bool by_element =
      aligned && trace.body(op) != nullptr &&
      !has_node(trace.body(op), [](const Node& node) { return !is_elementwise(node.primitive); });
  const std::vector<std::string>& names = trace.site(op).operand_names;
  for (size_t i = 0; i < trace.operands(op).size(); ++i) {
    const View& view = trace.operands(op)[i];
    const Input* input = trace.is_leaf(view.value) ? input_of(trace, view.value) : nullptr;
    OperandSummary operand{input == nullptr ? "" : input->name, trace.type(view), {}};
    if (i < names.size()) {
      operand.name = names[i];
    }
    if (by_element && broadcasts_to(operand.type.shape, shape) &&
        !trace.extent(view.value).is_empty()) {
      operand.value = replay.read(view).broadcast_to(shape).at(first);
    }
    finding.operands.push_back(std::move(operand));
  }
}

void add_members(Replay& replay, const Event& event, Finding& finding) {
  const Trace& trace = replay.trace();
  const int op = event.place.op;
  for (const Mapping& map : trace.site(op).maps) {
    std::set<int64_t> indexes;
    if (map.index != kNone) {
      indexes.insert(map.index);
    } else if (!trace.results(op).empty()) {
      const Tensor result = replay.read(trace.results(op).front().view);
      const Mask bad = whole_size(replay, event) == result.size() ? whole_marks(replay, event)
                                                                  : classify(result);
      const Shape& shape = result.shape();
      const bool has_axis = map.axis >= 0 && map.axis < std::ssize(shape);
      const int64_t stride = has_axis ? row_major_strides(shape)[map.axis] : 0;
      for (int64_t i = 0; has_axis && i < std::ssize(bad); ++i) {
        if (bad[i] != 0) {
          indexes.insert(i / stride % shape[map.axis]);
        }
      }
    }
    if (!indexes.empty()) {
      finding.members.push_back({map.kind, {indexes.begin(), indexes.end()}});
    }
  }
}

void locate_at_leaf(Replay& replay, const Trail& trail, const Event& event, Finding& finding) {
  const Trace& trace = replay.trace();
  if (const int reader = first_reader(trace, trail, event.value); reader != kNone) {
    locate_at_op(replay, reader, finding);
  }
  if (!is_unwritten(trace, event.value)) {
    finding.phase = Phase::Input;
  }
  if (const Input* input = input_of(trace, event.value)) {
    finding.tensor = input->name;
    const Layout layout = trace.layout(input->view);
    if (const Mask own = event.marks.empty() ? Mask{} : read_through(layout, event.marks);
        any(own)) {
      finding.element = unravel(first_marked(own), layout.shape);
    }
  }
}

void add_rows(Replay& replay, const std::vector<Event>& events, Fault& fault) {
  const std::optional<BatchRows> rows =
      any(events.front().marks) ? rows_of(replay, events) : std::nullopt;
  if (!rows) {
    return;
  }
  fault.finding.samples = rows->samples;
  if (rows->element && rows->element->size() > 1 && fault.finding.tensor.empty()) {
    fault.finding.notes.push_back(
        cat("its place in the batch is `", rows->input->name, "` at ", to_string(*rows->element)));
    fault.finding.details["batch_input"] = rows->input->name;
    fault.finding.details["batch_element"] =
        std::vector<double>(rows->element->begin(), rows->element->end());
  }
  const auto is_ragged = [](const Input& input) { return !input.sample_rows.empty(); };
  if (std::ranges::none_of(replay.trace().inputs, is_ragged)) {
    add_row_replacement(fault.plan.repairs, replay, rows->samples.places);
  }
}

// The events that are the same fault: other runs of the call, or other inputs of the batch.
std::vector<Event> events_like(const Replay& replay, const Trail& trail, const Event& event) {
  std::vector<Event> alike = {event};
  for (const Event& other : trail.events) {
    const bool same = event.kind == Event::Kind::Leaf
                          ? other.value != event.value && !is_deliberate(replay, other)
                          : other.place.op != event.place.op && other.place.op != kNone &&
                                replay.trace().same_call(other.place.op, event.place.op);
    if (other.kind == event.kind && same) {
      alike.push_back(other);
    }
  }
  return alike;
}

// A loop can make the path a million ops long, so only its two ends are kept.
std::vector<OpSummary> path_from(const Replay& replay, const Trail& trail, int first_op) {
  std::vector<int> ops;
  for (int op = first_op; trail.next.contains(op); op = trail.next.at(op)) {
    ops.push_back(op);
  }
  if (std::ssize(ops) > 2 * kPathEnd) {
    ops.erase(ops.begin() + kPathEnd, ops.end() - kPathEnd);
  }
  std::vector<OpSummary> path;
  path.reserve(ops.size());
  for (const int op : ops) {
    path.push_back(summarize_bad_result(replay, op));
  }
  return path;
}

// Whether the event's elements are only those that lie in the excerpt of a tensor.
bool is_cut_short(Replay& replay, const Event& event) {
  const Trace& trace = replay.trace();
  const Extent extent = event.kind == Event::Kind::Leaf ? trace.extent(event.value)
                                                        : trace.extent_of_op(event.place.op);
  if (extent.is_whole() || extent.is_empty()) {
    return false;
  }
  const Counts all = event.kind == Event::Kind::Leaf
                         ? counts_of_leaf(replay, event.value)
                         : summarize_bad_result(replay, event.place.op).counts;
  return count_marked(whole_marks(replay, event)) < all.bad();
}

}  // namespace

Fault describe_fault(Replay& replay, const Trail& trail, const Event& event,
                     const std::string& doubt) {
  const Trace& trace = replay.trace();
  RuleContext context(replay, trail, event);
  Fault fault;
  Finding& finding = fault.finding;
  if (event.kind != Event::Kind::Raise && trace.summary.collective_at(event.place.op) != nullptr) {
    fault.plan.unprovable = "it came from another rank";
  } else {
    Diagnosis diagnosis = doubt.empty() ? name_cause(context) : undecided(context, doubt);
    diagnosis.state(finding);
    fault.cause = diagnosis.cause;
    fault.plan = std::move(diagnosis.explanation);
  }

  fault.event = event;
  fault.deliberate = is_deliberate(replay, event);
  add_step(trace, finding);

  const Event& shown = fault.plan.shown ? *fault.plan.shown : event;
  std::vector<Event> alike = events_like(replay, trail, event);
  for (const Event& other : alike) {
    if (other.place.op != kNone && reads_nan(replay, other.place.op)) {
      fault.births_that_read_nan.push_back(other.place.op);
    }
  }
  if (shown.kind == Event::Kind::Leaf) {
    locate_at_leaf(replay, trail, shown, finding);
  } else {
    locate_at_op(replay, shown.place.op, finding);
  }
  try {
    fault.overflowed = context.overflowed();
    if (shown.kind != Event::Kind::Leaf) {
      describe_element(replay, shown, finding);
      add_members(replay, shown, finding);
    }
    // An update, like a divergence, mixes all rows.
    if (finding.phase != Phase::Optimizer && !fault.blames(Culprit::Run) &&
        !is_cut_short(replay, shown)) {
      const bool filled_in = context.is_birth_at({Primitive::Constant}) && !trail.fills.empty();
      const std::vector<Event>& births = filled_in ? trail.fills : alike;
      add_rows(replay, fault.plan.shown ? std::vector{shown} : births, fault);
    }
  } catch (const Omitted&) {
    if (finding.phase != Phase::Optimizer) {
      finding.notes.emplace_back(
          "finding the rows of the batch needs tensors that the trace omits");
    }
  } catch (const Unavailable&) {
    finding.notes.emplace_back("the rows of the batch are known only after a full replay");
  }
  finding.path = path_from(replay, trail, finding.op ? finding.op->index : kNone);
  return fault;
}

Fault describe_raise(Replay& replay, int op) {
  return describe_fault(replay, {}, {Event::Kind::Raise, {op, kNone}, kNone, {}});
}

void add_step(const Trace& trace, Finding& finding) {
  finding.trace = trace.path;
  finding.step = trace.summary.step;
  finding.rank = trace.summary.rank;
  finding.world_size = trace.summary.world_size;
  finding.op_total = trace.op_count();
}

}  // namespace nanhunt
