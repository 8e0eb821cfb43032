// Whether two steps give the same from the same leaves.
#pragma once

#include "diff/numbering.h"

namespace nanhunt {

// A smaller factor on the loss is more likely a weight than a loss scale.
inline constexpr double kLeastLossScale = 32;

struct OutputComparison {
  Numbering numbering;
  Agreement agreement = Agreement::Agrees;
  std::vector<size_t> differing{};  // Pairs of outputs: a loss alone, if one differs.
};

// Computes nothing if the ops alone show that the outputs agree, and stops at the first loss or
// update that differs. With `only`, it looks at that pair of outputs and no other. It takes what it
// can from `earlier`, which has the same equality and only the substitution's `ones`.
OutputComparison compare_outputs(const StepPair& step, Equality equality,
                                 const Substitution& substitution = {},
                                 std::optional<size_t> only = {},
                                 const Numbering* earlier = nullptr);

}  // namespace nanhunt
