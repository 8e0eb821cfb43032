// Reading a checkpoint's values, a chunk at a time.
#pragma once

#include "finding/checkpoint.h"

namespace nanhunt {

// With `threads` 0, one for each core. Throws Error unless every tensor could be checked.
CheckpointScan scan_checkpoint(const std::string& path, int threads);

}  // namespace nanhunt
