// Eigenvalues and singular values by Jacobi rotations.
#include <algorithm>
#include <cfloat>
#include <numeric>

#include "reference/dense.h"

namespace nanhunt::reference {
namespace {

constexpr int kMostSweeps = 60;

// The unitary change of two columns that makes [[first, off], [conj(off), second]] diagonal.
template <typename T>
struct Rotation {
  double cosine;
  T sine;

  Rotation(T first, T second, T off) {
    const double gap = std::real(second - first) / (2 * std::abs(off));
    const double tangent = std::copysign(1.0, gap) / (std::fabs(gap) + std::hypot(1.0, gap));
    cosine = 1 / std::hypot(1.0, tangent);
    sine = tangent * cosine * (off / std::abs(off));
  }

  void apply(Dense<T>& matrix, int64_t p, int64_t q) const {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      const T x = matrix(row, p);
      const T y = matrix(row, q);
      matrix(row, p) = cosine * x - conjugate(sine) * y;
      matrix(row, q) = sine * x + cosine * y;
    }
  }
};

// Calls rotate(p, q) on all pairs, until it has nothing more to do.
template <typename Rotate>
void sweep(int64_t size, const Rotate& rotate) {
  bool changed = true;
  for (int round = 0; changed && round < kMostSweeps; ++round) {
    changed = false;
    for (int64_t p = 0; p < size; ++p) {
      for (int64_t q = p + 1; q < size; ++q) {
        changed = rotate(p, q) || changed;
      }
    }
  }
}

template <typename T>
Dense<T> columns_sorted_by(const Dense<T>& matrix, const std::vector<double>& keys) {
  std::vector<int64_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t column) { return keys[column]; });
  Dense<T> sorted = matrix;
  for (int64_t i = 0; i < matrix.rows * matrix.columns; ++i) {
    sorted.elements[i] = matrix(i / matrix.columns, order[i % matrix.columns]);
  }
  return sorted;
}

// Turns each column so that its largest entry among the first `leading` rows is positive.
template <typename T>
void fix_phases(Dense<T>& result, int64_t leading) {
  for (int64_t column = 0; column < std::min(result.columns, leading); ++column) {
    T largest = 0;
    for (int64_t row = 0; row < leading; ++row) {
      largest = std::abs(result(row, column)) > std::abs(largest) ? result(row, column) : largest;
    }
    for (int64_t row = 0; row + 1 < result.rows; ++row) {
      result(row, column) *= conjugate(largest) / std::abs(largest);
    }
  }
}

// For a matrix that is no wider than tall. U and V are square.
template <typename T>
std::vector<double> tall_svd(Dense<T> a, Dense<T>& u, Dense<T>& v) {
  v = Dense<T>::identity(a.columns);
  sweep(a.columns, [&](int64_t p, int64_t q) {
    const T off = a.inner(p, q);
    if (std::abs(off) <= DBL_EPSILON * std::sqrt(std::abs(a.inner(p, p) * a.inner(q, q)))) {
      return false;
    }
    const Rotation<T> rotation(a.inner(p, p), a.inner(q, q), off);
    rotation.apply(a, p, q);
    rotation.apply(v, p, q);
    return true;
  });
  std::vector<double> keys(a.columns);
  for (int64_t column = 0; column < a.columns; ++column) {
    keys[column] = -std::abs(a.inner(column, column));
  }
  a = columns_sorted_by(a, keys);
  v = columns_sorted_by(v, keys);
  // The columns are orthogonal now, so R is diagonal, and Q completes them to a basis.
  u = householder(a);
  std::vector<double> values(a.columns);
  for (int64_t column = 0; column < a.columns; ++column) {
    values[column] = std::abs(a(column, column));
    for (int64_t row = 0; row < u.rows; ++row) {
      u(row, column) *= std::real(a(column, column)) < 0 ? -1 : 1;
    }
  }
  return values;
}

}  // namespace

template <typename T>
void eigh(Dense<T> a, Dense<T>& result) {
  Dense<T> vectors = Dense<T>::identity(a.rows);
  sweep(a.rows, [&](int64_t p, int64_t q) {
    if (std::abs(a(p, q)) <= DBL_EPSILON / 4 * (std::abs(a(p, p)) + std::abs(a(q, q)))) {
      return false;
    }
    const Rotation<T> rotation(a(p, p), a(q, q), a(p, q));
    rotation.apply(a, p, q);
    a = a.adjoint();
    rotation.apply(a, p, q);
    rotation.apply(vectors, p, q);
    return true;
  });
  result.insert(vectors, 0);
  std::vector<double> values(a.rows);
  for (int64_t i = 0; i < a.rows; ++i) {
    values[i] = std::real(a(i, i));
    result(a.rows, i) = values[i];
  }
  result = columns_sorted_by(result, values);
  fix_phases(result, a.rows);
}

template <typename T>
void svd(const Dense<T>& a, Dense<T>& result) {
  Dense<T> u{0, 0};
  Dense<T> v{0, 0};
  const auto values = a.rows >= a.columns ? tall_svd(a, u, v) : tall_svd(a.adjoint(), v, u);
  result.insert(u, 0);
  result.insert(v, a.rows);
  result.insert({1, std::ssize(values), {values.begin(), values.end()}}, a.rows + a.columns);
  fix_phases(result, a.rows);
}

template void eigh(Dense<double>, Dense<double>&);
template void eigh(Dense<std::complex<double>>, Dense<std::complex<double>>&);
template void svd(const Dense<double>&, Dense<double>&);
template void svd(const Dense<std::complex<double>>&, Dense<std::complex<double>>&);

}  // namespace nanhunt::reference
