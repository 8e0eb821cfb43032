// Saying where a divisor or the argument of a log became zero.
#pragma once

#include "causes/scene.h"

namespace nanhunt {

// Adds a note, if the scene is at a pole and another op made the zero by rounding or cancelling.
void explain_zero(Scene& scene, Explanation& explanation);

}  // namespace nanhunt
