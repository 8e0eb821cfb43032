// The origin of a divergence or a spike in the optimizer: its schedule, settings or state.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// Why no replay can confirm an origin.
inline constexpr const char* kEarlierSteps =
    "it acted in earlier steps, which the trace does not hold";

// A step at which the learning rate leapt up, or turned negative.
struct RateJump {
  int64_t step = 0;
  double rate = 0;
  double before = 0;
  size_t group = 0;
};

// Oldest first.
std::vector<RateJump> rate_jumps(const Trace& trace);
OriginExplanation origin_in_rate(const Trace& trace, const RateJump& jump);

// `began` is the step at which the growth began. `overshot` says that the loss grew with each
// update.
std::optional<OriginExplanation> origin_of_divergence(Replay& replay, int64_t began, bool overshot);

}  // namespace nanhunt
