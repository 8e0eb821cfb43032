// Telling a program's test for NaN or Inf from its other branches.
#pragma once

#include "replay/replay.h"

namespace nanhunt {

// Whether the edits of `changed` reach the flags and counts that the op reads only through tests
// for NaN or Inf.
bool only_tests_finiteness(Replay& base, const Replay& changed, int op);

}  // namespace nanhunt
