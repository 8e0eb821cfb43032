#include "cuda/device_view.h"

#include <bit>

#include "tensor/error.h"

namespace nanhunt::cuda {

DeviceView device_view(const Tensor& tensor) {
  DeviceView result{};
  result.buffer = tensor.memory.get();
  result.offset = tensor.layout.offset;
  result.element_bytes = static_cast<int16_t>(info(tensor.dtype).bytes);
  result.rank = 1;
  result.has_31_bit_positions = tensor.size() <= INT32_MAX;
  if (tensor.size() <= 1) {
    return result;
  }
  const Layout flat = tensor.layout.coalesced();
  if (flat.shape.size() > kMaxAxes) {
    throw Unsupported(cat("more than ", kMaxAxes, " strided axes"));
  }
  result.rank = static_cast<int16_t>(flat.shape.size());
  for (int number = 0; number < result.rank; ++number) {
    DeviceView::Axis& axis = result.axes[number];
    axis.length = flat.shape[result.rank - 1 - number];
    axis.stride = flat.strides[result.rank - 1 - number];
    if (result.has_31_bit_positions) {
      // Granlund and Montgomery's division by an invariant integer.
      const auto length = static_cast<uint64_t>(axis.length);
      axis.shift = std::bit_width(length - 1);
      axis.multiplier =
          static_cast<uint32_t>(((std::bit_ceil(length) - length) << 32) / length + 1);
    }
  }
  return result;
}

}  // namespace nanhunt::cuda
