// A difference in words, with both runs' places and values.
#pragma once

#include "diff/leaves.h"
#include "diff/parting.h"

namespace nanhunt {

// The first of these, with a count of the rest.
FirstDifference describe_inputs(const StepPair& step, std::span<const LeafGap> gaps);

// Replays as far as the two ops, for their values.
FirstDifference describe_parting(const StepPair& step, const Numbering& numbering,
                                 const Parting& parting);

// For two ops without a body, whose stored results are apart.
FirstDifference describe_stored(const StepPair& step, const Both<int>& ops, const Gap& gap,
                                const Shape& shape);
FirstDifference describe_kernel(const StepPair& step, const Both<int>& ops,
                                const Both<double>& recorded, double replayed,
                                std::optional<size_t> suspect);
// `finding` may be null.
FirstDifference describe_failure(const StepPair& step, size_t failed, const Both<int>& ops,
                                 const Finding* finding);

}  // namespace nanhunt
