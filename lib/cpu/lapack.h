// The LAPACK routines that the matrix primitives use, for float, double and their complex types.
#pragma once

#include <complex>
#include <cstdint>
#include <vector>

namespace nanhunt::cpu {

// A matrix as LAPACK stores it, column by column.
template <typename T>
struct ColumnMajor {
  int rows;
  int columns;
  std::vector<T> elements = std::vector<T>(int64_t{rows} * columns);

  T& operator()(int64_t row, int64_t column) { return elements[column * rows + row]; }
  T operator()(int64_t row, int64_t column) const { return elements[column * rows + row]; }
};

// No matrix may be empty. Only `cholesky` and `solve` may be given NaN or Inf: the others can loop
// for ever on them, or pick a pivot outside the matrix.
template <typename T>
struct Lapack {
  using Matrix = ColumnMajor<T>;
  using Reals = std::vector<decltype(std::real(T{}))>;

  // Reads the lower triangle. Gives the index of the first bad pivot, or the size if there is none.
  static int cholesky(Matrix& a);
  static void solve(const Matrix& a, Matrix& b, bool upper, bool unit_diagonal);
  // Gives the pivots, numbered from 1.
  static std::vector<int> lu(Matrix& a);
  // `a` becomes R, from its diagonal on. Gives that many columns of Q.
  static Matrix qr(Matrix& a, int width);
  // These give the values, or none if they did not converge. In `eigh`, `a` becomes the vectors.
  static Reals eigh(Matrix& a);
  static Reals svd(Matrix& a, Matrix& u, Matrix& v_adjoint);
};

}  // namespace nanhunt::cpu
