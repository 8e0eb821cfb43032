// Trained linear layers. Nothing bounds their results, so a what-if may change those freely.
#pragma once

#include "replay/replay.h"

namespace nanhunt {

// If the op is a linear layer, a convolution or an embedding, or adds the bias to one: the leaf
// that holds its weights. Else kNone, also where the weights were normalised or masked first.
int weights_of_layer(const Replay& replay, int op);

}  // namespace nanhunt
