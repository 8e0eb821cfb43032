#include "cpu/skinny_gemm.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "tensor/simd.h"

namespace nanhunt::cpu {
namespace {

constexpr int64_t kPartialSums = 32;

template <typename T>
void add_multiple(T* __restrict sums, T factor, const T* __restrict values, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    sums[i] += factor * values[i];
  }
}

template <typename T>
T inner_product(const T* x, const T* y, int64_t count) {
  std::array<T, kPartialSums> sums{};
  int64_t done = 0;
  for (; done + kPartialSums <= count; done += kPartialSums) {
    for (int64_t i = 0; i < kPartialSums; ++i) {
      sums[i] += x[done + i] * y[done + i];
    }
  }
  return std::inner_product(x + done, x + count, y + done, std::reduce(sums.begin(), sums.end()));
}

template <typename T>
NANHUNT_SIMD void multiply_rows(const Matrix& left, const Matrix& right, const Matrix& result,
                                bool accumulate) {
  const auto* b = reinterpret_cast<const T*>(right.data);
  for (int64_t row = 0; row < result.rows; ++row) {
    const T* a = reinterpret_cast<const T*>(left.data) + row * left.row_stride;
    T* sums = reinterpret_cast<T*>(result.data) + row * result.row_stride;
    if (!accumulate) {
      std::fill_n(sums, result.columns, 0);
    }
    if (right.column_stride == 1) {
      for (int64_t k = 0; k < left.columns; ++k) {
        add_multiple(sums, a[k * left.column_stride], b + k * right.row_stride, result.columns);
      }
    } else {
      for (int64_t column = 0; column < result.columns; ++column) {
        sums[column] += inner_product(a, b + column * right.column_stride, left.columns);
      }
    }
  }
}

}  // namespace

void multiply_skinny(const Matrix& left, const Matrix& right, const Matrix& result,
                     bool accumulate) {
  if (result.dtype == DType::Float32) {
    multiply_rows<float>(left, right, result, accumulate);
  } else {
    multiply_rows<double>(left, right, result, accumulate);
  }
}

}  // namespace nanhunt::cpu
