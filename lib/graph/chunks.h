// Iterating over a tensor's elements as doubles, a chunk at a time, so that no large copy is made.
#pragma once

#include "graph/box.h"
#include "tensor/tensor.h"

namespace nanhunt {

// Small boxes that make up the shape, in row-major order.
std::vector<Box> chunks_of(const Shape& shape);

inline Tensor part_of(const Tensor& tensor, const Box& box) {
  return tensor.with_layout(part_of(tensor.layout, box));
}

// Calls visit(real part) in row-major order until it gives true, and says whether it did.
template <typename Visit>
bool any_value(const Tensor& tensor, Visit&& visit) {
  for (const Box& chunk : chunks_of(tensor.shape())) {
    for (const double value : part_of(tensor, chunk).values()) {
      if (visit(value)) {
        return true;
      }
    }
  }
  return false;
}

// The same with visit(first's, second's), for two tensors of one shape.
template <typename Visit>
bool any_pair(const Tensor& first, const Tensor& second, Visit&& visit) {
  for (const Box& chunk : chunks_of(first.shape())) {
    const std::vector<double> left = part_of(first, chunk).values();
    const std::vector<double> right = part_of(second, chunk).values();
    for (size_t i = 0; i < left.size(); ++i) {
      if (visit(left[i], right[i])) {
        return true;
      }
    }
  }
  return false;
}

template <typename Visit>
void for_each_value(const Tensor& tensor, Visit&& visit) {
  any_value(tensor, [&](double value) {
    visit(value);
    return false;
  });
}

template <typename Visit>
void for_each_pair(const Tensor& first, const Tensor& second, Visit&& visit) {
  any_pair(first, second, [&](double left, double right) {
    visit(left, right);
    return false;
  });
}

}  // namespace nanhunt
