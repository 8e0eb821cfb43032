// Where two graphs fork: the ops that read shared values, and give a value that the other lacks.
#pragma once

#include "diff/outputs.h"

namespace nanhunt {

struct Fork {
  // A result or a leaf of each step. kNone where one has nothing in that place.
  Both<int> values{kNone, kNone};
  // The side that has an additional op here, if that is the difference.
  std::optional<size_t> extra{};
  bool is_same_op = false;
};

// Walks back from the outputs that differ. The likeliest comes first. With `after_backward` it
// stops at the gradients.
std::vector<Fork> find_forks(const StepPair& step, const OutputComparison& comparison,
                             bool after_backward);

// What takes the difference away, in every run of its call. Empty if that cannot be expressed.
std::optional<Substitution> substitution_for(const StepPair& step, const Fork& fork);

}  // namespace nanhunt
