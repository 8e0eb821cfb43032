// The parameters whose gradients rose before the loss did, as far as the history shows.
#pragma once

#include "spike/updates.h"

namespace nanhunt {

using Bursts = std::map<const Update*, int64_t>;  // With the step of each.

// Throws Unavailable.
Bursts find_bursts(SpikeStep& step, const std::vector<Update>& updates);

}  // namespace nanhunt
