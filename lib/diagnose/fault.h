// One fault of a step: located, named and described, but not yet proved.
#pragma once

#include "causes/causes.h"

namespace nanhunt {

struct Fault {
  Finding finding;
  const Cause* cause = nullptr;  // Null for what a collective brought, which no report shows.
  Explanation explanation;
  Event event;
  bool overflowed = false;
  bool deliberate = false;
  // The ops on the trail at which the same call gave birth beside NaN from elsewhere.
  std::vector<int> births_beside_nan;

  bool came_from_another_rank() const { return cause == nullptr; }
  bool blames(Culprit culprit) const { return cause != nullptr && cause->blames(culprit); }
};

// Empty if no op can be blamed. The repairs refer to `replay`, which must outlive them.
std::optional<Fault> find_fault(Replay& replay, const Symptom& symptom);

// For a failure that the replay does not have, or may not look into: goes by the recorded counts.
std::optional<Fault> find_recorded_fault(Replay& replay, const std::optional<Symptom>& symptom);

}  // namespace nanhunt
