// Plain statistics of tensors and series.
#pragma once

#include <span>

#include <map>
#include <string>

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

// A few thousand elements at most. Tensors of the same size are sampled at the same positions.
std::vector<double> sample_of(const Tensor& tensor);

// The norm of all tensors together, from the norm of each.
double total_norm(const std::map<std::string, double>& norms);

// Both give 0 for no values.
double quantile(std::vector<double> values, double share);
double root_mean_square(std::span<const double> values);

}  // namespace nanhunt
