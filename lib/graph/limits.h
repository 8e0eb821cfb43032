// What a trace may ask for. docs/limits.md lists these; each is far above real use.
#pragma once

#include <cstdint>

#include "graph/trace.h"

namespace nanhunt {

inline constexpr int64_t kMaxOps = 100'000'000;
inline constexpr int64_t kMaxNodesInBody = 1'000'000;

// Throws Error if one of the trace's tensors alone is larger than this.
void require_tensors_fit(const Trace& trace, int64_t memory_bytes);

// With swap.
int64_t machine_memory();

}  // namespace nanhunt
