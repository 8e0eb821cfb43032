// A small matrix of double or complex double.
#pragma once

#include <complex>
#include <vector>

#include "kernels/portable.h"

namespace nanhunt::reference {

template <typename T>
T conjugate(T value) {
  if constexpr (ComplexNumber<T>) {
    return std::conj(value);
  } else {
    return value;
  }
}

template <typename T>
struct Dense {
  int64_t rows;
  int64_t columns;
  std::vector<T> elements = std::vector<T>(rows * columns);

  static Dense identity(int64_t size) {
    Dense result{size, size};
    for (int64_t i = 0; i < size; ++i) {
      result(i, i) = 1;
    }
    return result;
  }

  T& operator()(int64_t row, int64_t column) { return elements[row * columns + column]; }
  T operator()(int64_t row, int64_t column) const { return elements[row * columns + column]; }

  Dense adjoint() const {
    Dense result{columns, rows};
    for (int64_t i = 0; i < rows * columns; ++i) {
      result(i % columns, i / columns) = conjugate(elements[i]);
    }
    return result;
  }

  // The inner product of two columns, conjugating the first.
  T inner(int64_t first, int64_t second) const {
    T sum = 0;
    for (int64_t row = 0; row < rows; ++row) {
      sum += conjugate((*this)(row, first)) * (*this)(row, second);
    }
    return sum;
  }

  // Copies as many columns of `part` as fit, from `first_row` down.
  void insert(const Dense& part, int64_t first_row) {
    for (int64_t row = 0; row < part.rows; ++row) {
      for (int64_t column = 0; column < std::min(columns, part.columns); ++column) {
        (*this)(first_row + row, column) = part(row, column);
      }
    }
  }
};

// Q is square, and `a` becomes R.
template <typename T>
Dense<T> householder(Dense<T>& a);

// These fill the packed result of their primitive.
template <typename T>
void eigh(Dense<T> a, Dense<T>& result);
template <typename T>
void svd(const Dense<T>& a, Dense<T>& result);

}  // namespace nanhunt::reference
