// A difference in words, with both runs' places and values.
#pragma once

#include "diff/fork.h"
#include "diff/leaves.h"

namespace nanhunt {

// A difference, and the op of each step at which it lies.
struct LocatedDifference {
  FirstDifference difference;
  Both<int> ops{kNone, kNone};
  bool is_from_peers = false;  // Another rank's traces can say more.
};

Both<int> ops_of(const FirstDifference& difference);

// The first of these, with a count of the rest.
FirstDifference describe_inputs(const StepPair& step, std::span<const LeafGap> gaps);

// Replays as far as the two ops, for their values.
FirstDifference describe_fork(const StepPair& step, const Numbering& numbering, const Fork& fork);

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
