// All the faults of a step, each with its proofs, its origin and its fix.
#pragma once

#include <vector>

#include "diagnose/fault.h"
#include "session/session.h"

namespace nanhunt {

// Makes the first fault harmless in a what-if. If the step still fails, the fault that shows then
// is made harmless too, and so on. `base` has run, and `first` was found in it.
std::vector<Finding> prove_all_faults(Session& session, Replay& base, Fault first);

}  // namespace nanhunt
