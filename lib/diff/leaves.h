// Comparing what the two steps start from.
#pragma once

#include "compare/rounding.h"
#include "diff/step_pair.h"

namespace nanhunt {

// What the steps before this one showed.
struct EarlierSteps {
  const StepPair* previous = nullptr;  // Only if it is the very step before.
  bool is_seen = false;                // Some were compared, and none differed.
  bool has_rounding = false;
};

struct LeafGap {
  Both<ValueRef> ends;  // A side that lacks the leaf has no value.
  Distance distance{};
  Both<bool> was_changed{};  // It is not what that run's last step left.
};

// Each list is in the order in which the step reads its leaves.
struct LeafGaps {
  bool have_same_bits = true;
  std::vector<LeafGap> inputs;
  std::vector<LeafGap> draws;
  // State that rounding may have moved, in steps that were not kept.
  std::vector<LeafGap> after_unseen_steps;
  // What the other ranks put into a collective.
  std::vector<LeafGap> from_peers;
};

// Also decides which of B's leaves stand for A's. Differing constants do not: they count only by
// what they do to the outputs.
LeafGaps compare_leaves(StepPair& step, const EarlierSteps& earlier_steps);

}  // namespace nanhunt
