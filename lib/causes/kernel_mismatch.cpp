#include <algorithm>

#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

// Recomputed operands differ in the last bit, and that can be the whole difference.
bool has_exact_operands(const Scene& scene) {
  return std::ranges::all_of(scene.trace.operands(scene.op), [&](const View& operand) {
    return scene.trace.is_leaf(operand.value) || scene.replay.is_pinned(operand.value) ||
           !is_inexact(scene.trace.type(operand).dtype);
  });
}

Counts counts_in_float64(Scene& scene) {
  WhatIf what_if = scene.replay.edits();
  Editor editor(scene.trace, what_if);
  editor.touch(scene.op);
  editor.widen({scene.op}, DType::Float64);
  Replay wide(scene.replay.root(), std::move(what_if));
  return wide.backend().scan(wide.read(scene.trace.result_of(scene.event.value).view));
}

}  // namespace

std::optional<Explanation> kernel_mismatch(Scene& scene) {
  if (scene.op == kNone || scene.event.place.slot != kNone || scene.event.value == kNone ||
      scene.trace.body(scene.op) == nullptr) {
    return std::nullopt;
  }
  const Result& result = scene.trace.result_of(scene.event.value);
  if (!has_exact_operands(scene)) {
    return std::nullopt;
  }
  const Counts exact = counts_in_float64(scene);
  // Near the type's limit, rounding or the order of a sum decides.
  const double limit = info(scene.trace.type(result.view).dtype).largest;
  if (exact.bad() > 0 || exact.max_abs > limit / 2) {
    return std::nullopt;
  }
  return Explanation{
      .headline = "the op gave NaN or Inf from operands on which the mathematics is finite",
      .label = cat("gave ", result.recorded ? to_string(*result.recorded) : "NaN or Inf",
                   " when recorded; in float64 no element is above ", number(exact.max_abs)),
      .advice =
          "Suspect the kernel, the compiler or the hardware: try another implementation of this "
          "op, another release, or another device",
      .details = {{"float64_max_abs", exact.max_abs}},
      .unprovable = "the replay does not have the kernel's fault"};
}

}  // namespace nanhunt::rules
