// How far apart two correct results may be.
#pragma once

#include <optional>
#include <span>

#include "kernels/backend.h"

namespace nanhunt {

// The first element at which two tensors are too far apart; one that differs in class, if any does.
struct Gap {
  int64_t position;
  double first;
  double second;

  bool in_class() const { return classify(first) != classify(second); }
};

// Of one operation in that type, with room for a library's last bits.
double relative_error(DType dtype);

// A complex tensor as a real one, with a last axis for the two parts.
Tensor as_real(const Tensor& tensor);

// Euclidean norms, over the elements that are finite in both tensors.
struct Distance {
  double gap = 0;
  double first = 0;
  double second = 0;
  std::optional<Gap> widest;  // One in class, if there is any.

  // Inf if they differ in class.
  double relative() const;
};
Distance distance(const Tensor& first, const Tensor& second);

// For two tensors that should hold the same numbers, of which one may have been cast.
std::optional<Gap> gap_beyond_cast(const Tensor& first, const Tensor& second);

// A quick test for the results of a whole body. What passes it agrees; what fails it still may.
std::optional<Gap> visible_gap(const Body& body, const Tensor& first, const Tensor& second);

// For two results of one node from the same arguments: a gap that no order of summing and no
// library's last bits explain.
std::optional<Gap> gap_beyond_rounding(Backend& cpu, const Node& node, std::span<const Tensor> args,
                                       const Tensor& first, const Tensor& second);

Tensor evaluate_in_float64(Backend& cpu, const Node& node, std::span<const Tensor> args);

}  // namespace nanhunt
