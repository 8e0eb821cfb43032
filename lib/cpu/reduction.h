// `reduce`, fused onto the end of a loop. The order of combining follows from the shape and the
// axes alone, so neither layouts, fusion nor threads change a sum's last bit.
#pragma once

#include "cpu/loop_builder.h"

namespace nanhunt::cpu {

// Adds the loop to the plan, and reduces one of its values as the node says. The result has the
// value's compute type, unless the loop is empty.
TensorRef emit_reduction(Plan& plan, LoopBuilder& loop, int value, const Node& node);

}  // namespace nanhunt::cpu
