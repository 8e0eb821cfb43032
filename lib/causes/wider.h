// Telling precision from mathematics.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// The ops that lead from `first` to `last`, both included.
std::vector<int> ops_between(const Trace& trace, int first, int last);

// The context's element with these ops, its own among them, computed in float32.
std::optional<double> result_in_float32(RuleContext& context, const std::vector<int>& ops);

}  // namespace nanhunt
