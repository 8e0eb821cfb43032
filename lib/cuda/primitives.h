// The primitives that are more than a step of a formula. None is given an empty result to make,
// unless it can raise.
#pragma once

#include "cuda/work.h"

namespace nanhunt::cuda {

// axes.cpp
Formula reduce(Work& work, const Formula& terms, const Shape& axes, Combine combine,
               bool ignore_nan = false);
Formula arg_reduce(Work& work, const Node& node, const Formula& terms);
Formula scan(Work& work, const Node& node, const Formula& terms);
Formula argsort(Work& work, const Node& node, const Formula& keys);

// Both are packed, and of the keys' shape.
struct Sorted {
  Tensor keys;
  Tensor positions;
};
// Along the last axis. The keys are float64, int64 or uint64.
Sorted sort_lines(Work& work, const Formula& keys, bool descending);

// moves.cpp
Formula bitcast(Work& work, const Formula& source, const TensorType& type);
Formula concat(Work& work, std::span<const Formula> parts, int64_t axis, const Shape& shape);
Formula pad(Work& work, const Formula& source, const Formula& value, const Shape& low,
            const Shape& shape);
// `places` has the shape of the terms. The result stays in their compute type.
Formula fold(Work& work, Formula terms, Layout places, const Shape& shape);

// indexing.cpp
Formula gather(Work& work, const Node& node, std::span<const Formula> args, const Shape& shape);
Formula scatter(Work& work, const Node& node, std::span<const Formula> args);
Formula nonzero(Work& work, const Node& node, const Formula& flags);
Formula check(Work& work, const Node& node, const Formula& flags);

// products.cpp
// Two factors in a type that cuBLAS multiplies, and the narrowest that loses nothing.
struct Factors {
  Formula left;
  Formula right;
};
Factors factors_of(Work& work, const Formula& left, const Formula& right);
// Packed, in the compute type. No axis may be empty.
Tensor multiply(Work& work, const Factors& factors, bool tf32);
Formula dot(Work& work, const Node& node, const Formula& left, const Formula& right,
            const Shape& shape);

// convolution.cpp
Formula convolve(Work& work, const Node& node, const Formula& first, const Formula& second,
                 const Shape& shape);

}  // namespace nanhunt::cuda
