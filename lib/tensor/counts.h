// Which elements are NaN or infinite.
#pragma once

#include <algorithm>
#include <complex>
#include <cstdint>
#include <vector>

#include "tensor/tensor.h"

namespace nanhunt {

// Why an element is not finite. The values are bits, so kInf and kBad are masks.
enum Badness : uint8_t { kFinite = 0, kNan = 1, kPosInf = 2, kNegInf = 4, kInf = 6, kBad = 7 };

// One Badness for each element, in row-major order.
using Mask = std::vector<uint8_t>;

inline Badness classify(double value) {
  if (std::isnan(value)) {
    return kNan;
  }
  if (std::isinf(value)) {
    return value > 0 ? kPosInf : kNegInf;
  }
  return kFinite;
}

inline Badness classify(std::complex<double> value) {
  if (std::isnan(value.imag()) || std::isfinite(value.real())) {
    return classify(value.imag());
  }
  return classify(value.real());
}

Mask classify(const Tensor& tensor);

// Calls visit with each element, as a double or a complex double.
template <typename Visit>
void for_each_inexact(const Tensor& tensor, Visit&& visit) {
  visit_dtype(tensor.dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (!std::is_integral_v<T>) {
      using Wide = std::conditional_t<kIsComplex<T>, std::complex<double>, double>;
      const T* buffer = reinterpret_cast<const T*>(tensor.memory.get());
      for_each_position(tensor.layout,
                        [&](int64_t address) { visit(static_cast<Wide>(buffer[address])); });
    }
  });
}

struct Counts {
  int64_t nan = 0;
  int64_t posinf = 0;
  int64_t neginf = 0;
  // The largest finite magnitude (of either part, if complex); negative where unknown.
  double max_abs = 0;

  int64_t bad() const { return nan + posinf + neginf; }

  void merge(const Counts& other) {
    nan += other.nan;
    posinf += other.posinf;
    neginf += other.neginf;
    max_abs = std::max(max_abs, other.max_abs);
  }

  bool operator==(const Counts&) const = default;
};

// Slow; Backend::scan is the fast version. All zero for types that cannot hold NaN.
Counts count_bad(const Tensor& tensor);

}  // namespace nanhunt
