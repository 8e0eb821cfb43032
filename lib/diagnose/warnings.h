#pragma once

#include "finding/finding.h"
#include "replay/replay.h"

namespace nanhunt {

// Indexes that the framework silently clamped, dropped or answered with a finite filler.
std::vector<Warning> silent_index_warnings(Replay& replay);

}  // namespace nanhunt
