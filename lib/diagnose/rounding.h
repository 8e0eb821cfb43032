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

// A quick test for the results of a whole body. What passes it agrees; what fails it still may.
std::optional<Gap> visible_gap(const Body& body, const Tensor& first, const Tensor& second);

// For two results of one node from the same arguments: a gap that no order of summing and no
// library's last bits explain.
std::optional<Gap> gap_beyond_rounding(Backend& cpu, const Node& node, std::span<const Tensor> args,
                                       const Tensor& first, const Tensor& second);

Tensor evaluate_in_float64(Backend& cpu, const Node& node, std::span<const Tensor> args);

}  // namespace nanhunt
