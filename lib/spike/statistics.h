// Plain statistics of tensors and series.
#pragma once

#include <span>

#include "kernels/backend.h"

namespace nanhunt {

// A row-major float32 copy of a tensor, or the tensor itself if it is one already.
class Floats {
 public:
  Floats(Backend& backend, const Tensor& tensor);

  int64_t size() const { return std::ssize(elements_); }
  double operator[](int64_t position) const { return elements_[position]; }
  double sum() const;
  double norm() const;

 private:
  Tensor tensor_;
  std::span<const float> elements_;
};

// A few thousand elements at most, from the same positions in all tensors of one size.
std::vector<double> sample_of(const Tensor& tensor);

// Both give 0 for no values.
double quantile(std::vector<double> values, double share);
double root_mean_square(std::span<const double> values);

}  // namespace nanhunt
