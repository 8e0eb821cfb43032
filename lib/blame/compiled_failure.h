// A failure that only the compiled run has, and the search for a what-if that reproduces it.
#pragma once

#include "blame/symptom.h"
#include "replay/optimisations.h"

namespace nanhunt {

// The results of the compiled run that are finite when the ops run one by one.
struct CompiledFailure {
  std::vector<const CompiledResult*> bad;  // In the order in which they are made; never empty.
  std::vector<const CompiledResult*> finite;
  std::vector<int> regions;  // Those that the first bad result follows from, the nearest first.
};

// Empty unless the compiled run has a bad result of its own that follows from a region, and the
// base's `symptom` is no failure of the ops themselves.
std::optional<CompiledFailure> find_compiled_failure(Replay& base,
                                                     const std::optional<Symptom>& symptom);

struct Reproduction {
  // What makes the same results go bad; empty if nothing does. The latest place comes first.
  std::vector<Optimisation> optimisations;
  int other_places = 0;          // How many calls beside the first one's they change.
  bool has_same_counts = false;  // Also of NaN and Inf in each result.
  std::vector<OptimisationKind> tried;
  int replays = 0;
};

// The base must have run. The number of replays grows with the logarithm of the number of calls.
Reproduction reproduce(Replay& base, const CompiledFailure& failure);

}  // namespace nanhunt
