#pragma once

#include "finding/comparison.h"
#include "session/session.h"

namespace nanhunt {

// Runs the step on the session's device and on `second`: op by op from the same operands, and then
// each on its own, where rounding may add up. `earlier` is a run on the session's device, which
// that device must repeat.
Comparison compare_devices(Session& session, const Replay& earlier, Backend& second);

}  // namespace nanhunt
