#include "blame/recorded_trail.h"

#include <algorithm>
#include <set>

#include "finding/wording.h"

namespace nanhunt {
namespace {

// Empty if the recording has no counts for the value.
std::optional<Counts> recorded_counts(Replay& replay, int value) {
  const Trace& trace = replay.trace();
  if (!is_inexact(trace.values[value].dtype)) {
    return Counts{};
  }
  if (!trace.is_leaf(value)) {
    std::optional<Counts> counts;
    for (int version = value; version != kNone && !trace.is_leaf(version);) {
      const Result& result = trace.result_of(version);
      if (!result.recorded) {
        return std::nullopt;
      }
      counts = result.recorded;
      version = counts->bad() > 0 ? kNone : result.base;
    }
    return counts;
  }
  // State that the step left finite was finite before, which saves reading it.
  for (const Output& output : trace.outputs) {
    const Input* before =
        output.recorded && output.recorded->bad() == 0 ? trace.earlier_version(output) : nullptr;
    if (before != nullptr && before->view.value == value) {
      return Counts{};
    }
  }
  try {
    return counts_of_leaf(replay, value);
  } catch (const Unavailable&) {
    return Counts{};
  }
}

bool fills_with_infinity(const Trace& trace, int op) {
  return has_node(trace.body(op), [](const Node& node) {
    return node.primitive == Primitive::Constant && (classify(node.value) & kInf) != 0;
  });
}

RecordedValue recorded_leaf(const Trace& trace, int value, const Counts& counts) {
  const Input* input = input_of(trace, value);
  const bool is_fault = counts.nan > 0 || (input != nullptr && input->role == InputRole::Batch);
  return {counts,
          {},
          is_fault ? std::optional<Event>({Event::Kind::Leaf, {}, value, {}}) : std::nullopt};
}

RecordedValue recorded_result(Replay& replay, const GradientFlow& flow, int value,
                              const Counts& own) {
  const Trace& trace = replay.trace();
  const Result& result = trace.result_of(value);
  if (!result.recorded || result.recorded->bad() == 0) {
    return {own, {result.base}, std::nullopt};
  }
  const int op = trace.producer(value);
  std::vector<int> with_nan;
  std::vector<int> with_infinity;
  for (const int position : operands_of_result(trace, value)) {
    const int operand = trace.operands(op)[position].value;
    const Counts counts = recorded_counts(replay, operand).value_or(Counts{.nan = 1});
    if (counts.nan > 0) {
      with_nan.push_back(operand);
    }
    if (counts.bad() > counts.nan) {
      with_infinity.push_back(operand);
    }
  }
  // If the incoming gradient is NaN already, a bad factor beside it is not to blame.
  const auto is_incoming = [&](int operand) { return flow.is_incoming(op, operand); };
  if (std::ranges::any_of(with_nan, is_incoming)) {
    std::erase_if(with_nan, std::not_fn(is_incoming));
  }
  RecordedValue found{own, own.nan > 0 && !with_nan.empty() ? with_nan : with_infinity, {}};
  const bool is_new = found.sources.empty();
  if (own.nan > 0 ? with_nan.empty() : is_new && !fills_with_infinity(trace, op)) {
    found.event = {is_new ? Event::Kind::Birth : Event::Kind::InfToNan, {op, kNone}, value, {}};
  }
  return found;
}

}  // namespace

std::map<int, RecordedValue> recorded_trail(Replay& replay, const std::vector<int>& starts) {
  const Trace& trace = replay.trace();
  std::set<int> pending(starts.begin(), starts.end());
  std::set<int> with_wanted_nan = pending;
  const GradientFlow flow(trace);
  std::map<int, RecordedValue> trail;
  while (!pending.empty()) {
    const int value = pending.extract(std::prev(pending.end())).value();
    std::optional<Counts> own = recorded_counts(replay, value);
    if (!own) {
      return {};
    }
    // Ignore NaN that no later value inherits, such as padding that is sliced off.
    own->nan = with_wanted_nan.contains(value) ? own->nan : 0;
    if (own->bad() > 0) {
      const RecordedValue& found = trail[value] = trace.is_leaf(value)
                                                      ? recorded_leaf(trace, value, *own)
                                                      : recorded_result(replay, flow, value, *own);
      pending.insert(found.sources.begin(), found.sources.end());
      if (own->nan > 0) {
        with_wanted_nan.insert(found.sources.begin(), found.sources.end());
      }
    }
  }
  return trail;
}

std::optional<Event> recorded_birth(Replay& replay, const std::vector<const Output*>& outputs) {
  std::vector<int> starts;
  starts.reserve(outputs.size());
  for (const Output* output : outputs) {
    starts.push_back(output->view.value);
  }
  for (const auto& [value, entry] : recorded_trail(replay, starts)) {
    if (entry.event) {
      return entry.event;
    }
  }
  return std::nullopt;
}

Counts counts_of_leaf(Replay& replay, int leaf) {
  const Excerpt* excerpt = replay.trace().excerpt_of(leaf);
  return excerpt != nullptr && excerpt->recorded ? *excerpt->recorded
                                                 : replay.backend().scan(replay.buffer(leaf));
}

}  // namespace nanhunt
