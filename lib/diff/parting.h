// Where two graphs part: the ops that start from shared values, and give what the other lacks.
#pragma once

#include "diff/outputs.h"

namespace nanhunt {

struct Parting {
  // A result or a leaf of each step. kNone where one has nothing in that place.
  Both<int> values{kNone, kNone};
  // The side whose op is one that the other does without, if that is how they part.
  std::optional<size_t> extra{};
  bool is_same_op = false;
};

// Walks back from the outputs that differ. The likeliest comes first. With `after_backward` it
// stops at the gradients.
std::vector<Parting> find_partings(const StepPair& step, const OutputComparison& comparison,
                                   bool after_backward);

// What takes the difference away, in every run of its call. Empty if that cannot be expressed.
std::optional<Substitution> substitution_for(const StepPair& step, const Parting& parting);

}  // namespace nanhunt
