// Asking why a value is zero.
#pragma once

#include "blame/structure.h"

namespace nanhunt {

// A node that made a zero from arguments that were not zero.
struct ZeroOrigin {
  Place place;
  int64_t position = 0;
};

// The origins of one zero element, the nearest first.
std::vector<ZeroOrigin> origins_of_zero(Replay& replay, const Place& place, int64_t position);

// If these elements of a gradient are zero because the forward pass discarded them, by a select,
// by indexing or by a mask of 0 and 1: the op that did it. Else kNone.
int selection_behind(Replay& replay, const GradientFlow& flow, const Place& place,
                     const Mask& zeros);

}  // namespace nanhunt
