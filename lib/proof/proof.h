// Proving findings and repairs by replay.
#pragma once

#include "diagnose/fault.h"

namespace nanhunt {

// A what-if that has run.
struct Trial {
  std::unique_ptr<Replay> replay;
  std::optional<Symptom> symptom;
  // Why its outcome says nothing about the real program, if so.
  std::string why_invalid;
};

Trial run_trial(Replay& base, WhatIf edits);

// Whether the step with `edits` ends without a symptom, while with only `others`, which `edits`
// includes, it has one. Gives the trial too.
std::pair<Proof, Trial> prove(Replay& base, const WhatIf& others, WhatIf edits);

// Replaces the fault's bad elements by a finite value. Any one value can cause trouble further on,
// as 0 does in a division, so each `attempt` takes another. Gives false where it cannot be done.
inline constexpr int kHarmlessValueCount = 3;
bool make_harmless(Replay& base, const Fault& fault, int attempt, WhatIf& edits);

}  // namespace nanhunt
