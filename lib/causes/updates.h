// What can be wrong with the updates of a run that diverged.
#pragma once

#include "causes/scene.h"

namespace nanhunt {

// `began` is the step at which the growth began. A loss that `overshot` grew with every update.
std::optional<Root> root_of_divergence(Replay& replay, int64_t began, bool overshot);

}  // namespace nanhunt
