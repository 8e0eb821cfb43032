// Walking back by the recorded counts alone: op by op rather than by element, with no replay.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

// The earliest event on the way to the outputs that were bad when recorded. It has a value, but no
// slot and no marks. Empty if nothing was bad, or the counts give out on the way.
std::optional<Event> recorded_birth(Replay& replay, const std::vector<const Output*>& outputs);

}  // namespace nanhunt
