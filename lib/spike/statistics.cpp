#include "spike/statistics.h"

#include <algorithm>
#include <numeric>

namespace nanhunt {

Floats::Floats(Backend& backend, const Tensor& tensor)
    : tensor_(backend.convert(tensor, DType::Float32)) {
  if (!tensor_.layout.is_row_major()) {
    const Tensor packed = Tensor::zeros(DType::Float32, tensor.shape());
    backend.copy(tensor_, packed);
    tensor_ = packed;
  }
  elements_ = {tensor_.data<float>(), static_cast<size_t>(tensor_.size())};
}

double Floats::sum() const {
  return std::accumulate(elements_.begin(), elements_.end(), 0.0);
}

double Floats::norm() const {
  double squares = 0;
  for (const double element : elements_) {
    squares += element * element;
  }
  return std::sqrt(squares);
}

std::vector<double> sample_of(const Tensor& tensor) {
  constexpr int64_t kMost = 4096;
  const int64_t size = tensor.size();
  // A stride that shares a factor with the size would miss whole columns.
  int64_t stride = std::max<int64_t>(size / kMost, 1);
  while (size > 0 && std::gcd(stride, size) > 1) {
    ++stride;
  }
  std::vector<double> sample(size < 2 * kMost ? size : kMost);
  for (int64_t i = 0; i < std::ssize(sample); ++i) {
    sample[i] = tensor.at(i * stride % size);
  }
  return sample;
}

double quantile(std::vector<double> values, double share) {
  std::erase_if(values, [](double value) { return std::isnan(value); });
  if (values.empty()) {
    return 0;
  }
  const auto chosen = values.begin() + std::lround(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, chosen);
  return *chosen;
}

double total_norm(const std::map<std::string, double>& norms) {
  double total = 0;
  for (const auto& [name, norm] : norms) {
    total = std::hypot(total, norm);
  }
  return total;
}

double root_mean_square(std::span<const double> values) {
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  return values.empty() ? 0 : std::sqrt(squares / static_cast<double>(values.size()));
}

}  // namespace nanhunt
