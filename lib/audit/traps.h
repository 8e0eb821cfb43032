// Each of these looks for one kind of trap, and adds those that a what-if confirms.
#pragma once

#include "audit/probe.h"

namespace nanhunt::traps {

void unguarded_where(Prober& prober);
void emptiable_softmax(Prober& prober);
void little_headroom(Prober& prober);
void lost_epsilon(Prober& prober);
void silent_index(Prober& prober);

}  // namespace nanhunt::traps
