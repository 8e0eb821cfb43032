// Matrix products through OpenBLAS, on the calling thread.
#pragma once

#include <cstddef>

#include "tensor/layout.h"

namespace nanhunt::cpu {

struct Matrix {
  std::byte* data;
  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;

  static Matrix packed(std::byte* data, DType dtype, int64_t rows, int64_t columns) {
    return {data, dtype, rows, columns, columns, 1};
  }

  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }
  std::byte* at(int64_t row, int64_t column) const {
    return data + (row * row_stride + column * column_stride) * info(dtype).bytes;
  }
  Matrix part(int64_t row, int64_t height, int64_t column, int64_t width) const {
    return {at(row, column), dtype, height, width, row_stride, column_stride};
  }
  // Whether each row is packed, and BLAS can step from one to the next.
  bool has_packed_rows() const;
};

// Whether `multiply` takes the last two axes of the layout as they are.
bool suits_blas(const Layout& layout);

// result = left x right, or result += left x right. All have one compute type and none is empty.
void multiply(const Matrix& left, const Matrix& right, const Matrix& result,
              bool accumulate = false);

}  // namespace nanhunt::cpu
