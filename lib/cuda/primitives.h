// The primitives that need launches of their own. None is called for an empty result, unless it can
// raise.
#pragma once

#include "cuda/kernel_queue.h"

namespace nanhunt::cuda {

// axes.cpp
LazyTensor reduce(KernelQueue& queue, const LazyTensor& terms, const Shape& axes, Combine combine,
                  bool ignore_nan = false);
LazyTensor arg_reduce(KernelQueue& queue, const Node& node, const LazyTensor& terms);
LazyTensor scan(KernelQueue& queue, const Node& node, const LazyTensor& terms);
LazyTensor argsort(KernelQueue& queue, const Node& node, const LazyTensor& keys);

// Both are packed, and of the keys' shape.
struct Sorted {
  Tensor keys;
  Tensor positions;
};
// Along the last axis. The keys are float64, int64 or uint64.
Sorted sort_lines(KernelQueue& queue, const LazyTensor& keys, bool descending);

// moves.cpp
LazyTensor bitcast(KernelQueue& queue, const LazyTensor& source, const TensorType& type);
LazyTensor concat(KernelQueue& queue, std::span<const LazyTensor> parts, int64_t axis,
                  const Shape& shape);
LazyTensor pad(KernelQueue& queue, const LazyTensor& source, const LazyTensor& value,
               const Shape& low, const Shape& shape);
// `targets` has the shape of the terms. The result stays in their compute type.
LazyTensor fold(KernelQueue& queue, LazyTensor terms, Layout targets, const Shape& shape);

// indexing.cpp
LazyTensor gather(KernelQueue& queue, const Node& node, std::span<const LazyTensor> args,
                  const Shape& shape);
LazyTensor scatter(KernelQueue& queue, const Node& node, std::span<const LazyTensor> args);
LazyTensor nonzero(KernelQueue& queue, const Node& node, const LazyTensor& flags);
LazyTensor check(KernelQueue& queue, const Node& node, const LazyTensor& flags);

// products.cpp
// Two factors in a type that cuBLAS multiplies, and the narrowest that loses nothing.
struct Factors {
  LazyTensor left;
  LazyTensor right;
};
Factors factors_of(KernelQueue& queue, const LazyTensor& left, const LazyTensor& right);
// Packed, in the compute type. No axis may be empty.
Tensor multiply(KernelQueue& queue, const Factors& factors, bool tf32);
LazyTensor dot(KernelQueue& queue, const Node& node, const LazyTensor& left,
               const LazyTensor& right, const Shape& shape);

// convolution.cpp
LazyTensor convolve(KernelQueue& queue, const Node& node, const LazyTensor& first,
                    const LazyTensor& second, const Shape& shape);

}  // namespace nanhunt::cuda
