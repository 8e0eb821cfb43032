// One fault of a step: located, named and described, but not yet proved.
#pragma once

#include "causes/causes.h"

namespace nanhunt {

struct Fault {
  Finding finding;
  const Cause* cause = nullptr;  // Null if the NaN or Inf came through a collective.
  ProofPlan plan;
  Event event;
  bool overflowed = false;
  bool deliberate = false;  // The program wrote the infinity on purpose, as in a mask.
  // The runs of the same call that both make new NaN or Inf and read NaN from another fault.
  std::vector<int> births_that_read_nan;

  bool came_from_another_rank() const { return cause == nullptr; }
  bool blames(Culprit culprit) const { return cause != nullptr && cause->blames(culprit); }
};

// `doubt` says what a partial trace leaves unknown. With one, the cause is `unknown`.
Fault describe_fault(Replay& replay, const Trail& trail, const Event& event,
                     const std::string& doubt = "");
Fault describe_raise(Replay& replay, int op);

// Says which trace, step and rank the finding is of.
void add_step(const Trace& trace, Finding& finding);

}  // namespace nanhunt
