// Recognising 0 × NaN where the zero was meant to discard the NaN.
#pragma once

#include "blame/trail.h"

namespace nanhunt {

// For a product or quotient: the marked elements that meet such a zero, if any.
std::optional<MaskedProduct> find_masked_product(BodyValues& values, int slot, const Mask& marks,
                                                 const GradientFlow& flow);

// For a matrix product or convolution: the marked elements of the argument
// `arg` that are multiplied only by such zeros, if any.
std::optional<MaskedProduct> find_masked_terms(BodyValues& values, int slot, size_t arg,
                                               const Mask& arg_marks, const GradientFlow& flow);

}  // namespace nanhunt
