// Each of these looks for one kind of trap, and adds those that a what-if confirms.
#pragma once

#include "audit/hazard.h"

namespace nanhunt::traps {

void unguarded_where(Prober& prober);
void emptiable_softmax(Prober& prober);
void little_headroom(Prober& prober);
void lost_epsilon(Prober& prober);
void silent_index(Prober& prober);
void unguarded_maths(Prober& prober);

// The ways in which unguarded_maths tries to make one op fail. Each gives whether it did.
bool count_is_zero(Hazard& hazard);
bool norm_is_zero(Hazard& hazard);
bool activation_is_large(Hazard& hazard);

}  // namespace nanhunt::traps
