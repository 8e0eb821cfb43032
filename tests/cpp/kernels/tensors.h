// Operands for kernel tests.
#pragma once

#include <limits>
#include <vector>

#include "tensor/tensor.h"

namespace nanhunt::testing {

inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// The types of a TypeSet.
std::vector<DType> dtypes_in(int families);

inline Tensor tensor(DType dtype, const Shape& shape, const std::vector<double>& values) {
  return Tensor::from_values(dtype, shape, values);
}
inline Tensor list(DType dtype, const std::vector<double>& values) {
  return tensor(dtype, {std::ssize(values)}, values);
}

// Seeded whole numbers, both parts of a complex one. Small ones keep every sum exact.
Tensor whole(DType dtype, const Shape& shape, int64_t lowest = -3, int64_t highest = 3);
// Seeded values between -1 and 1.
Tensor noise(DType dtype, const Shape& shape);
// The tensor, with NaN, +Inf and -Inf at one position each if its type can hold them.
Tensor spoiled(Tensor tensor);
// A list of the type's limits, zeros, NaN and Inf, and both sides of each function's thresholds.
Tensor special_values(DType dtype, bool few);

enum class Arrangement : uint8_t { Packed, Transposed, ReversedWithGaps };

// A zeroed tensor whose buffer has unused elements at both ends.
struct GuardedTensor {
  Tensor tensor;
  int64_t buffer_size;

  GuardedTensor(const TensorType& type, Arrangement arrangement);
  // Whether the elements of the buffer outside the tensor are still zero.
  bool guards_intact() const;
};

}  // namespace nanhunt::testing
