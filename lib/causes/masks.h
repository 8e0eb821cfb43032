// What the causes about deliberate infinities share.
#pragma once

#include "causes/scene.h"

namespace nanhunt {

// Says where the infinities on the trail were put in.
void relate_masks(const Scene& scene, Explanation& explanation);

}  // namespace nanhunt
