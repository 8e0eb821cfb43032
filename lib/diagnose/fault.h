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

// With a `doubt`, the cause is left open.
Fault describe_fault(Replay& replay, const Trail& trail, const Event& event,
                     const std::string& doubt = "");
Fault describe_raise(Replay& replay, int op);

// Says which trace, step and rank the finding is of.
void add_step(const Trace& trace, Finding& finding);

}  // namespace nanhunt
