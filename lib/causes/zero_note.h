// Saying where a divisor or the argument of a log became zero.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// Adds a note, if the context is at a pole and another op made the zero by rounding or cancelling.
void explain_zero(RuleContext& context, Explanation& explanation);

}  // namespace nanhunt
