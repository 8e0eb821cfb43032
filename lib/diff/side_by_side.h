// The ops of two steps in rows, with the error between their results.
#pragma once

#include "diff/numbering.h"

namespace nanhunt {

// Replays both steps as they were recorded. Of a long step it gives the rows around `marked`, and
// an even choice of the rest.
std::vector<AlignedOps> side_by_side(const StepPair& step, const Numbering& numbering,
                                     const Both<int>& marked);

}  // namespace nanhunt
