// What the attributes of a node mean, where every backend must agree.
#pragma once

#include "graph/body.h"
#include "tensor/tensor.h"

namespace nanhunt {

inline constexpr int64_t kNoIndex = -1;

// The node's `value` as a scalar of that type.
Tensor scalar_value(const Node& node, DType dtype);

// What a reduction over nothing gives, as a scalar.
Tensor empty_reduction(Combine combine, DType dtype);

// Applies `wrap` and `out_of_range` to an index into an axis of that length. Gives kNoIndex where
// the element is filled or dropped. Throws KernelFault.
int64_t resolve_index(const Node& node, int64_t index, int64_t length);

// One sequence of a CTC primitive.
struct CtcSequence {
  int64_t frames;
  // The class of each state: the target's labels, with a blank before, between and after them.
  std::vector<int64_t> states;
};

// From the primitive's arguments. Throws KernelFault for a length or a label out of range.
CtcSequence ctc_sequence(const Node& node, std::span<const Tensor> args, int64_t number);

// Throws KernelFault unless a `nonzero` found as many elements as were recorded.
void require_recorded_size(const Node& node, int64_t found);

}  // namespace nanhunt
