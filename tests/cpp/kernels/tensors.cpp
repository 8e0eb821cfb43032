#include "tensors.h"

#include <algorithm>
#include <random>

namespace nanhunt::testing {
namespace {

constexpr int64_t kGuard = 3;

std::mt19937_64& generator() {
  static std::mt19937_64 seeded(1);
  return seeded;
}

std::vector<double> float_specials(const DTypeInfo& type, bool few) {
  std::vector<double> sizes = {0, type.smallest, 0.5, 1, 2, 3, type.largest, kInfinity, kNaN};
  if (!few) {
    const double exp_overflow = std::log(type.largest);
    const double exp_underflow = -std::log(type.smallest);
    const std::vector<double> more = {type.smallest / type.epsilon,
                                      1e-4,
                                      0.3,
                                      1 - type.epsilon / 2,
                                      1 + type.epsilon,
                                      1.5,
                                      2.5,
                                      7.3,
                                      20,
                                      127.9,
                                      128,
                                      255.5,
                                      256,
                                      exp_overflow - 0.01,
                                      exp_overflow + 0.01,
                                      exp_overflow + 0.68,  // sinh and cosh overflow log 2 later.
                                      exp_overflow + 0.71,
                                      exp_underflow,
                                      exp_underflow + 1,
                                      448,
                                      464,
                                      465,
                                      61439,
                                      61440,
                                      65519,
                                      65520,
                                      0x1p31,
                                      0x1p32,
                                      0x1p63,
                                      0x1p64};
    sizes.insert(sizes.end(), more.begin(), more.end());
  }
  std::vector<double> values;
  for (const double size : sizes) {
    values.insert(values.end(), {size, -size});
  }
  return values;
}

Tensor integer_specials(DType dtype) {
  const int64_t width = 8 * info(dtype).bytes;
  const auto highest = static_cast<int64_t>((uint64_t{1} << (width - 1)) - 1);
  const std::vector<int64_t> values = {0,  1,         -1,    2,       -2,          3,
                                       -7, width - 1, width, highest, -highest - 1};
  Tensor result = Tensor::zeros(dtype, {std::ssize(values)});
  for (int64_t i = 0; i < result.size(); ++i) {
    result.set_integer(i, values[i]);
  }
  return result;
}

Tensor complex_specials(DType dtype) {
  const std::vector<double> parts = {0, -1, 2.5, kInfinity, kNaN};
  Tensor result = Tensor::zeros(dtype, {std::ssize(parts) * std::ssize(parts)});
  for (int64_t i = 0; i < result.size(); ++i) {
    result.set(i, {parts[i / parts.size()], parts[i % parts.size()]});
  }
  return result;
}

}  // namespace

std::vector<DType> dtypes_in(int families) {
  std::vector<DType> dtypes;
  for (int number = 0; number <= static_cast<int>(DType::Bool); ++number) {
    if ((info(static_cast<DType>(number)).family & families) != 0) {
      dtypes.push_back(static_cast<DType>(number));
    }
  }
  return dtypes;
}

Tensor whole(DType dtype, const Shape& shape, int64_t lowest, int64_t highest) {
  Tensor result = Tensor::zeros(dtype, shape);
  const auto draw = [&] {
    return static_cast<double>(lowest +
                               static_cast<int64_t>(generator()() % (highest - lowest + 1)));
  };
  for (int64_t i = result.size(); i-- > 0;) {
    result.set(i, {draw(), draw()});
  }
  return result;
}

Tensor noise(DType dtype, const Shape& shape) {
  Tensor result = Tensor::zeros(dtype, shape);
  const auto draw = [] { return static_cast<double>(generator()()) * 0x1p-63 - 1; };
  for (int64_t i = result.size(); i-- > 0;) {
    result.set(i, {draw(), draw()});
  }
  return result;
}

Tensor spoiled(Tensor tensor) {
  if (is_inexact(tensor.dtype) && tensor.size() > 0) {
    for (const double value : {kInfinity, -kInfinity, kNaN}) {
      tensor.set(static_cast<int64_t>(generator()() % tensor.size()), value);
    }
  }
  return tensor;
}

Tensor special_values(DType dtype, bool few) {
  if (is_float(dtype)) {
    return list(dtype, float_specials(info(dtype), few));
  }
  if (is_complex(dtype)) {
    return complex_specials(dtype);
  }
  return dtype == DType::Bool ? list(dtype, {0, 1}) : integer_specials(dtype);
}

GuardedTensor::GuardedTensor(const TensorType& type, Arrangement arrangement) {
  Layout layout = Layout::row_major(type.shape);
  int64_t extent = layout.size();
  if (arrangement == Arrangement::Transposed) {
    layout.strides = row_major_strides({type.shape.rbegin(), type.shape.rend()});
    std::ranges::reverse(layout.strides);
  } else if (arrangement == Arrangement::ReversedWithGaps) {
    extent *= 2;
    layout.offset = std::max<int64_t>(extent - 2, 0);
    for (int64_t& stride : layout.strides) {
      stride *= -2;
    }
  }
  layout.offset += kGuard;
  buffer_size = extent + 2 * kGuard;
  tensor = Tensor::zeros(type.dtype, {buffer_size}).with_layout(layout);
}

bool GuardedTensor::guards_intact() const {
  const int64_t width = info(tensor.dtype).bytes;
  std::vector<std::byte> rest(tensor.memory.get(), tensor.memory.get() + buffer_size * width);
  for_each_position(tensor.layout, [&](int64_t position) {
    std::fill_n(rest.data() + position * width, width, std::byte{0});
  });
  return rest == std::vector<std::byte>(rest.size());
}

}  // namespace nanhunt::testing
