// Replaying in a wider type than was recorded.
#pragma once

#include "graph/trace.h"

namespace nanhunt {

// Narrower floats become `dtype`. A body that reinterprets bits stays as it is.
Body widened(const Body& body, DType dtype);
// The whole trace in that type. Its pins and counts no longer hold, and are dropped.
void widen(Trace& trace, DType dtype);

}  // namespace nanhunt
