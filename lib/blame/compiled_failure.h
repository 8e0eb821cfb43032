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

// Empty unless a compiled region gave a bad result that its ops, run one by one, do not give. Also
// empty if those ops fail by themselves; `symptom` is what their replay shows.
std::optional<CompiledFailure> find_compiled_failure(Replay& base,
                                                     const std::optional<Symptom>& symptom);

struct Reproduction {
  // The compiler's changes that make the same results go bad, the latest first; empty if none does.
  std::vector<Optimisation> optimisations;
  int other_places = 0;          // How many further calls they change.
  bool has_same_counts = false;  // The counts of NaN and Inf agree too.
  std::vector<OptimisationKind> tried;
  int replays = 0;
};

// Tries what compilers do, and bisects down to the calls that the failure needs, in O(log n)
// replays. `base` must have run.
Reproduction reproduce(Replay& base, const CompiledFailure& failure);

}  // namespace nanhunt
