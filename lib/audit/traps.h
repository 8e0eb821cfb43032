// Each of these looks for one kind of trap, and adds those that a what-if confirms.
#pragma once

#include "audit/risky_node.h"

namespace nanhunt::traps {

void unguarded_where(Auditor& auditor);
void emptiable_softmax(Auditor& auditor);
void little_headroom(Auditor& auditor);
void lost_epsilon(Auditor& auditor);
void silent_index(Auditor& auditor);
void unguarded_maths(Auditor& auditor);

// The ways in which unguarded_maths() tries to make one node fail. Each gives whether it did.
bool count_is_zero(RiskyNode& risky);
bool norm_is_zero(RiskyNode& risky);
bool activation_is_large(RiskyNode& risky);

}  // namespace nanhunt::traps
