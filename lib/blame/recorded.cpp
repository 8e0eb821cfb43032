#include "blame/recorded.h"

#include <set>

#include "finding/wording.h"

namespace nanhunt {
namespace {

// Empty where it is not known.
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
    return replay.backend().scan(replay.buffer(value));
  } catch (const Unavailable&) {
    return Counts{};
  }
}

bool fills_with_infinity(const Trace& trace, int op) {
  return has_node(trace.body(op), [](const Node& node) {
    return node.primitive == Primitive::Constant && (classify(node.value) & kInf) != 0;
  });
}

}  // namespace

std::optional<Event> recorded_birth(Replay& replay, const std::vector<const Output*>& outputs) {
  const Trace& trace = replay.trace();
  std::set<int> pending;
  for (const Output* output : outputs) {
    pending.insert(output->view.value);
  }
  std::optional<Event> earliest;
  while (!pending.empty()) {
    const int value = pending.extract(std::prev(pending.end())).value();
    const std::optional<Counts> own = recorded_counts(replay, value);
    if (!own) {
      return std::nullopt;
    }
    if (own->bad() == 0) {
      continue;
    }
    if (trace.is_leaf(value)) {
      const Input* input = input_of(trace, value);
      if (own->nan > 0 || (input != nullptr && input->role == InputRole::Batch)) {
        earliest = {Event::Kind::Leaf, {}, value, {}};
      }
      continue;
    }
    const Result& result = trace.result_of(value);
    if (result.recorded->bad() == 0) {
      pending.insert(result.base);
      continue;
    }
    const int op = trace.producer(value);
    std::vector<int> with_nan;
    std::vector<int> with_infinity;
    for (const View& operand : trace.operands(op)) {
      const Counts counts = recorded_counts(replay, operand.value).value_or(Counts{.nan = 1});
      if (counts.bad() > 0) {
        (counts.nan > 0 ? with_nan : with_infinity).push_back(operand.value);
      }
    }
    const std::vector<int>& sources = own->nan > 0 && !with_nan.empty() ? with_nan : with_infinity;
    pending.insert(sources.begin(), sources.end());
    if (own->nan > 0 ? with_nan.empty() : sources.empty() && !fills_with_infinity(trace, op)) {
      earliest = {sources.empty() ? Event::Kind::Birth : Event::Kind::Turn, {op, kNone}, value, {}};
    }
  }
  return earliest;
}

}  // namespace nanhunt
