// Telling precision from mathematics.
#pragma once

#include "causes/scene.h"

namespace nanhunt {

// The ops that lead from `first` to `last`, both included.
std::vector<int> ops_between(const Trace& trace, int first, int last);

// The scene's element with these ops, its own among them, computed in float32.
std::optional<double> result_in_float32(Scene& scene, const std::vector<int>& ops);

}  // namespace nanhunt
