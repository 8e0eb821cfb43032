// Whether a step starts from the state that the step before it left.
#pragma once

#include "diff/leaves.h"

namespace nanhunt {

enum class Continuity : uint8_t { Unknown, Kept, Changed };

// For each of the leaves, in each run. It replays `previous`.
std::vector<Both<Continuity>> continuity_of(const StepPair& previous, const StepPair& step,
                                            std::span<const LeafGap> leaves);

// A correct engine may be this many times further from the float64 result than the replay is. The
// margin is wider for a few elements, where the replay can be nearly exact by luck.
double error_margin(int64_t elements);

// The trace in float64, with its tensors shared.
Trace in_float64(const Trace& trace);

}  // namespace nanhunt
