// A tensor as a kernel sees it.
#pragma once

#include <stdexcept>

#include "kernels/portable.h"
#include "tensor/tensor.h"

// Left to itself, nvcc repeats rare code so often that it takes twice as long to compile.
#ifdef __CUDA_ARCH__
#define NANHUNT_PRAGMA(text) _Pragma(#text)
#define NANHUNT_UNROLL(times) NANHUNT_PRAGMA(unroll times)
#define NANHUNT_OUT_OF_LINE __noinline__
#else
#define NANHUNT_UNROLL(times)
#define NANHUNT_OUT_OF_LINE
#endif

namespace nanhunt::cuda {

// The device lacks something that a body needs, which the message names. The host runs the body.
class Unsupported : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline constexpr int kMaxAxes = 8;

NANHUNT_OUT_OF_LINE NANHUNT_HD inline int64_t long_quotient(int64_t dividend, int64_t divisor) {
  return dividend / divisor;
}

struct DeviceView {
  struct Axis {
    int64_t length;
    int64_t stride;
    // Together they divide by the length, which a GPU is slow to do itself.
    uint32_t multiplier;
    uint32_t shift;
  };

  std::byte* buffer;
  int64_t offset;
  int16_t element_bytes;
  int16_t rank;  // At least 1.
  bool has_31_bit_positions;
  Axis axes[kMaxAxes];  // The innermost first.

  // The buffer position of the element at a row-major position.
  NANHUNT_HD int64_t locate(int64_t position) const {
    int64_t address = offset;
    NANHUNT_UNROLL(1)
    for (int number = 0; number + 1 < rank; ++number) {
      const Axis& axis = axes[number];
      int64_t outer = 0;
      if (has_31_bit_positions) {
        const auto low = static_cast<uint32_t>(position);
        const auto high = static_cast<uint32_t>(uint64_t{low} * axis.multiplier >> 32);
        outer = (high + low) >> axis.shift;
      } else {
        outer = long_quotient(position, axis.length);
      }
      address += (position - outer * axis.length) * axis.stride;
      position = outer;
    }
    return address + position * axes[rank - 1].stride;
  }
};

// Throws Unsupported if the layout cannot be put in kMaxAxes axes.
DeviceView device_view(const Tensor& tensor);

}  // namespace nanhunt::cuda
