// Which elements are NaN or infinite.
#pragma once

#include <algorithm>
#include <complex>
#include <cstdint>
#include <vector>

#include "tensor/tensor.h"

namespace nanhunt {

// The classes of a bad element, as bits of a set. A finite element has none.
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

// The plain way, element by element. All zero for types that cannot hold NaN.
Counts count_bad(const Tensor& tensor);

}  // namespace nanhunt
