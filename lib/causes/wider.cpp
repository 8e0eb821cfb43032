#include "causes/wider.h"

namespace nanhunt {

std::optional<double> result_in_float32(Scene& scene, const std::vector<int>& ops) {
  WhatIf what_if = scene.replay.edits();
  if (!Editor(scene.trace, what_if).widen(ops, DType::Float32)) {
    return std::nullopt;
  }
  Replay wide(scene.replay.root(), std::move(what_if));
  // Widening keeps the slots' numbers.
  return BodyValues(wide, scene.op).at(scene.event.place.slot).at(scene.position);
}

}  // namespace nanhunt
