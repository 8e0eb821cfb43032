// Recognising 0 × NaN where the zero was meant to discard the NaN.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

// For a product or a quotient by element: the marked elements that have such a zero as a factor.
// The zero is one of a mask in the forward pass, or a gradient that a selection has set to 0.
std::optional<MaskedProduct> find_masked_product(BodyValues& values, int slot, const Mask& marks,
                                                 const GradientFlow& flow);

// For a matrix product or a convolution: the marked elements of the argument `arg` that are
// multiplied by such zeros alone.
std::optional<MaskedProduct> find_masked_terms(BodyValues& values, int slot, size_t arg,
                                               const Mask& arg_marks, const GradientFlow& flow);

}  // namespace nanhunt
