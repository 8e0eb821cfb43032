// A few random projections of a tensor. Two tensors are about as far apart as their sketches, so a
// value can be recognised after its memory is freed.
#pragma once

#include <array>

#include "kernels/backend.h"

namespace nanhunt {

struct Sketch {
  static constexpr size_t kProjections = 3;
  struct Sums {
    double plain = 0;
    double squares = 0;
    std::array<double, kProjections> projections{};
  };

  int64_t size = 0;
  bool is_inexact = false;
  // Of the ordinary elements, and of the logarithms of the rest: a mask's huge values would drown
  // all else.
  Sums ordinary;
  Sums huge;

  // Sketches at a distance d have keys within d * key_scale().
  double key() const { return ordinary.projections[0] + huge.projections[0]; }
  double key_scale() const;
  // Whether all elements are equal.
  bool is_uniform() const;
};

// Row-major, in memory of its own.
Tensor packed_copy(Backend& cpu, const Tensor& tensor);

// Of the elements in row-major order.
Sketch sketch_of(Backend& cpu, const Tensor& tensor);

// Relative to the larger tensor's norm. Inf for tensors of different sizes.
double distance(const Sketch& first, const Sketch& second);

}  // namespace nanhunt
