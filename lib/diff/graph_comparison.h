// Whether two steps compute the same from the same leaves, and if not, where they part.
#pragma once

#include "diff/describe.h"

namespace nanhunt {

struct GraphComparison {
  Numbering numbering;
  std::optional<LocatedDifference> difference;
  std::string why_inconclusive;
};

GraphComparison compare_graphs(const StepPair& step);

// `change` is a substitution in words, and `effect` what it does if the outputs then agree.
Proof proof_from(Agreement agreement, const std::string& change, const std::string& effect);

inline constexpr const char* kSameOutputs = "the step's outputs are the same";
inline constexpr const char* kOmitsTensors =
    "a trace omits tensors to stay within max_trace_bytes, and what it holds shows no difference";

}  // namespace nanhunt
