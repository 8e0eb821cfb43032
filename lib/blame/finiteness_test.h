// Telling a program's test for NaN or Inf from its other branches.
#pragma once

#include "replay/replay.h"

namespace nanhunt {

// Whether each changed bool or integer that the op reads comes from tests for NaN or Inf alone, as
// in `if isfinite(loss)`. Such a branch does not invalidate a what-if.
bool only_tests_finiteness(Replay& base, const Replay& changed, int op);

}  // namespace nanhunt
