// A strided view of shared memory. Copying a Tensor copies no elements.
#pragma once

#include <complex>
#include <cstddef>
#include <memory>
#include <vector>

#include "tensor/layout.h"

namespace nanhunt {

struct Tensor {
  DType dtype = DType::Float32;
  Layout layout;
  // Points at buffer position 0 and keeps the buffer alive. Null for no tensor.
  std::shared_ptr<std::byte> memory;

  // Row-major, in host memory.
  static Tensor zeros(DType dtype, const Shape& shape);
  static Tensor from_values(DType dtype, const Shape& shape, const std::vector<double>& values);

  explicit operator bool() const { return memory != nullptr; }
  const Shape& shape() const { return layout.shape; }
  int64_t size() const { return layout.size(); }
  int64_t bytes() const { return size() * info(dtype).bytes; }
  TensorType type() const { return {dtype, layout.shape}; }

  // The first element; strides count from here.
  template <typename T>
  T* data() const {
    return reinterpret_cast<T*>(memory.get()) + layout.offset;
  }

  Tensor with_layout(Layout other) const { return {dtype, std::move(other), memory}; }
  Tensor broadcast_to(const Shape& target) const {
    return with_layout(layout.broadcast_to(target));
  }

  // Slow access by row-major position, for reports and tests. `at` gives the real part.
  double at(int64_t position) const { return complex_at(position).real(); }
  std::complex<double> complex_at(int64_t position) const;
  int64_t integer_at(int64_t position) const;
  void set(int64_t position, std::complex<double> value) const;
  void set_integer(int64_t position, int64_t value) const;

  // The real parts in row-major order.
  std::vector<double> values() const;
};

}  // namespace nanhunt
