// What finding optimisations and applying them share.
#pragma once

#include "replay/optimisations.h"

namespace nanhunt {

// One step back through what only moves a value: a view, or the way from an op of the same region.
std::optional<OpSlot> moved_from(const Trace& trace, OpSlot at);

}  // namespace nanhunt
