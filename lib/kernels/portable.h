// What lets the element functors compile for both the host and a CUDA device.
#pragma once

#include <concepts>
#include <cstdint>
#include <stdexcept>

#ifdef __CUDACC__
#define NANHUNT_HD __host__ __device__
#else
#define NANHUNT_HD
#endif

namespace nanhunt {

// For a case that the type rules exclude. A device cannot throw.
[[noreturn]] NANHUNT_HD inline void impossible([[maybe_unused]] const char* what) {
#ifdef __CUDA_ARCH__
  __trap();
  __builtin_unreachable();
#else
  throw std::logic_error(what);
#endif
}

// The types that functors compute in. Narrow floats arrive as float and narrow integers as
// int64_t, and the caller rounds or wraps the result. A bool is a byte that holds 0 or 1.
using Flag = uint8_t;

template <typename T>
concept RealNumber = std::floating_point<T>;
template <typename T>
concept WholeNumber = std::same_as<T, int64_t> || std::same_as<T, uint64_t>;
template <typename T>
concept ComplexNumber = requires(T z) {
  z.imag();
};
template <typename T>
concept InexactNumber = RealNumber<T> || ComplexNumber<T>;
template <typename T>
concept BitPattern = WholeNumber<T> || std::same_as<T, Flag>;
template <typename T>
concept OrderedValue = RealNumber<T> || BitPattern<T>;

template <OrderedValue T>
NANHUNT_HD bool is_nan(T value) {
  return value != value;  // NOLINT(misc-redundant-expression): std::isnan lacks integers on a GPU.
}

}  // namespace nanhunt
