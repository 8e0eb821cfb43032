#include "tensor/counts.h"

#include <bit>

#include "tensor/runs.h"

namespace nanhunt {
namespace {

// Works on the bits, without branches, so that the compiler can vectorise loops over it.
uint8_t classify_float(float value) {
  constexpr int32_t kInfinity = 0x7F800000;
  const auto bits = std::bit_cast<int32_t>(value);
  const int32_t magnitude = bits & INT32_MAX;
  const int32_t infinity = bits < 0 ? kNegInf : kPosInf;
  return (magnitude > kInfinity ? kNan : 0) | (magnitude == kInfinity ? infinity : 0);
}

}  // namespace

Mask classify(const Tensor& tensor) {
  Mask mask(tensor.size(), kFinite);
  visit_dtype(tensor.dtype, [&]<typename T>(std::type_identity<T>) {
    const auto classify_element = [](T value) -> uint8_t {
      if constexpr (kIsComplex<T>) {
        return classify(std::complex<double>(value));
      } else if constexpr (std::is_same_v<T, double>) {
        return classify(value);
      } else {
        return classify_float(static_cast<float>(value));
      }
    };
    if constexpr (!std::is_integral_v<T>) {
      const T* buffer = reinterpret_cast<const T*>(tensor.memory.get());
      map_to_bytes(buffer, tensor.layout, mask.data(), classify_element);
    }
  });
  return mask;
}

Counts count_bad(const Tensor& tensor) {
  Counts counts;
  for_each_inexact(tensor, [&](auto value) {
    const Badness badness = classify(value);
    counts.nan += badness == kNan ? 1 : 0;
    counts.posinf += badness == kPosInf ? 1 : 0;
    counts.neginf += badness == kNegInf ? 1 : 0;
    if (badness == kFinite) {
      counts.max_abs =
          std::max({counts.max_abs, std::fabs(std::real(value)), std::fabs(std::imag(value))});
    }
  });
  return counts;
}

}  // namespace nanhunt
