// What finding optimisations and applying them share.
#pragma once

#include "replay/optimisations.h"

namespace nanhunt {

// Goes one step back to where a slot has its elements from: through a view, or from an operand to
// the op of the same region that made it.
std::optional<OpSlot> moved_from(const Trace& trace, OpSlot at);

}  // namespace nanhunt
