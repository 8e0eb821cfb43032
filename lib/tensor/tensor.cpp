#include "tensor/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <new>

#include "tensor/error.h"
#include "tensor/paging.h"

namespace nanhunt {
namespace {

constexpr int64_t kPageableBytes = int64_t{16} << 20;

template <typename T>
std::complex<double> widen(const T& element) {
  if constexpr (kIsComplex<T>) {
    return {element.real(), element.imag()};
  } else {
    return static_cast<double>(element);
  }
}

int64_t saturate(double value) {
  constexpr double kBelowLimit = 0x1.fffffffffffffp62;
  return std::isnan(value) ? 0 : static_cast<int64_t>(std::clamp(value, -0x1p63, kBelowLimit));
}

template <typename T>
T& element(const Tensor& tensor, int64_t position) {
  return reinterpret_cast<T*>(tensor.memory.get())[tensor.layout.locate(position)];
}

}  // namespace

Tensor Tensor::zeros(DType dtype, const Shape& shape) {
  const int64_t bytes = element_count(shape) * info(dtype).bytes;
  std::byte* pageable =
      has_memory_limit() && bytes >= kPageableBytes ? map_scratch(bytes) : nullptr;
  if (pageable != nullptr) {
    return {
        dtype, Layout::row_major(shape), {pageable, [bytes](std::byte* at) { unmap(at, bytes); }}};
  }
  void* memory = std::calloc(std::max<int64_t>(element_count(shape), 1), info(dtype).bytes);
  if (memory == nullptr) {
    throw std::bad_alloc();
  }
  return {dtype, Layout::row_major(shape), {static_cast<std::byte*>(memory), std::free}};
}

Tensor Tensor::from_values(DType dtype, const Shape& shape, const std::vector<double>& values) {
  Tensor tensor = zeros(dtype, shape);
  require(std::ssize(values) == tensor.size(), values.size(), " values do not fill the shape ",
          to_string(shape));
  for (int64_t i = 0; i < tensor.size(); ++i) {
    tensor.set(i, values[i]);
  }
  return tensor;
}

std::complex<double> Tensor::complex_at(int64_t position) const {
  return visit_dtype(
      dtype, [&]<typename T>(std::type_identity<T>) { return widen(element<T>(*this, position)); });
}

int64_t Tensor::integer_at(int64_t position) const {
  return visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<int64_t>(element<T>(*this, position));
    } else {
      return saturate(at(position));
    }
  });
}

void Tensor::set(int64_t position, std::complex<double> value) const {
  visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (kIsComplex<T>) {
      element<T>(*this, position) = T(value);
    } else if constexpr (std::is_integral_v<T>) {
      element<T>(*this, position) = static_cast<T>(saturate(value.real()));
    } else {
      element<T>(*this, position) = static_cast<T>(value.real());
    }
  });
}

void Tensor::set_integer(int64_t position, int64_t value) const {
  visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (std::is_integral_v<T>) {
      element<T>(*this, position) = static_cast<T>(value);
    } else {
      set(position, static_cast<double>(value));
    }
  });
}

std::vector<double> Tensor::values() const {
  std::vector<double> all;
  all.reserve(size());
  visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    const T* buffer = reinterpret_cast<const T*>(memory.get());
    for_each_position(layout,
                      [&](int64_t address) { all.push_back(widen(buffer[address]).real()); });
  });
  return all;
}

}  // namespace nanhunt
