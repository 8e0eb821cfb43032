// What the two runs' own kernels gave, as far as the traces tell.
#pragma once

#include "diff/describe.h"

namespace nanhunt {

namespace nanhunt {

bool is_from_peers = false;  // Another rank's traces can say more.
};

// Whether every op that the steps share gave the same in both. `exact` goes by Equality::SameOps.
bool recorded_alike(const StepPair& step, const Numbering& exact);

// The first op that gave, from the same operands, what rounding does not explain.
std::optional<LocatedDifference> find_kernel_difference(const StepPair& step,
                                                        const Numbering& exact,
                                                        const Numbering& numbering,
                                                        bool leaves_have_same_bits);

// Where NaN, Inf or an error arose, if only one of the steps had any.
std::optional<LocatedDifference> find_one_sided_failure(const StepPair& step,
                                                        const Numbering& numbering);

}  // namespace nanhunt
