// Saying where a divisor or the argument of a log became zero.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// Adds a note, if the event is at a pole and another op made the zero.
void explain_zero(RuleContext& context, Explanation& explanation);

}  // namespace nanhunt
