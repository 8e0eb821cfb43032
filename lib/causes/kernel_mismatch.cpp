#include <algorithm>

#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

// A recomputed operand may differ in its last bit, which alone could explain the mismatch.
bool has_exact_operands(const RuleContext& context) {
  return std::ranges::all_of(context.trace.operands(context.op), [&](const View& operand) {
    return context.trace.is_leaf(operand.value) || context.replay.is_pinned(operand.value) ||
           !is_inexact(context.trace.type(operand).dtype);
  });
}

Counts counts_in_float64(RuleContext& context) {
  WhatIf what_if = context.replay.edits();
  Editor editor(context.trace, what_if);
  editor.touch(context.op);
  editor.widen({context.op}, DType::Float64);
  Replay wide(context.replay.root(), std::move(what_if));
  return wide.backend().scan(wide.read(context.trace.result_of(context.event.value).view));
}

}  // namespace

std::optional<Explanation> kernel_mismatch(RuleContext& context) {
  if (context.op == kNone || context.event.place.slot != kNone || context.event.value == kNone ||
      context.trace.body(context.op) == nullptr) {
    return std::nullopt;
  }
  const Result& result = context.trace.result_of(context.event.value);
  if (!has_exact_operands(context)) {
    return std::nullopt;
  }
  const Counts exact = counts_in_float64(context);
  // Near the type's limit, rounding or the order of a sum decides.
  const double limit = info(context.trace.type(result.view).dtype).largest;
  if (exact.bad() > 0 || exact.max_abs > limit / 2) {
    return std::nullopt;
  }
  return Explanation{
      {.headline = "the op gave NaN or Inf from operands on which the mathematics is finite",
       .label = cat("gave ", result.recorded ? to_string(*result.recorded) : "NaN or Inf",
                    " when recorded; in float64 no element is above ", number(exact.max_abs)),
       .advice = "Suspect the kernel, the compiler or the hardware: try another implementation of "
                 "this op, another release, or another device",
       .details = {{"float64_max_abs", exact.max_abs}}},
      {.unprovable = "the replay does not have the kernel's fault"}};
}

}  // namespace nanhunt::rules
