// Choosing a finding's fix and its stopgap among the repairs.
#pragma once

#include "diagnose/fault.h"

namespace nanhunt {

// Replays the repairs in order, on top of `others`. The first verified one that can cure is the
// fix. Without such a one, the first that gets the step through is the stopgap.
// Gives the repair that is the fix, or null.
const Repair* add_fixes(Replay& base, const WhatIf& others, const Fault& fault, Finding& finding);

// For a step with several faults. A patch must cure the step, so the first finding gets the edits
// of all the fixes, if they do that together, and no other keeps any.
void join_patches(Replay& base, const std::vector<const Repair*>& cures,
                  std::vector<Finding>& findings);

// For a fault on which no repair can be tried, for this reason.
Fix untried_fix(const Trace& trace, const Fault& fault, const std::string& reason);

}  // namespace nanhunt
