#include "causes/wider.h"

#include <set>

namespace nanhunt {

std::vector<int> ops_between(const Trace& trace, int first, int last) {
  std::set<int> after = {first};
  for (int op = first + 1; op <= last; ++op) {
    trace.for_each_read(op, [&](int value) {
      if (after.contains(trace.producer(value))) {
        after.insert(op);
      }
    });
  }
  std::set<int> between = {last};
  for (int op = last; op > first; --op) {
    trace.for_each_read(op, [&](int value) {
      if (between.contains(op) && after.contains(trace.producer(value))) {
        between.insert(trace.producer(value));
      }
    });
  }
  return {between.begin(), between.end()};
}

std::optional<double> result_in_float32(RuleContext& context, const std::vector<int>& ops) {
  WhatIf what_if = context.replay.edits();
  if (!Editor(context.trace, what_if).widen(ops, DType::Float32)) {
    return std::nullopt;
  }
  Replay wide(context.replay.root(), std::move(what_if));
  // Widening keeps the slots' numbers, and the blocks.
  return BodyValues(wide, context.event.place).at(context.event.place.slot).at(context.position);
}

}  // namespace nanhunt
