#include <algorithm>

#include "reference/dense.h"
#include "reference/evaluation.h"
#include "tensor/counts.h"

namespace nanhunt::reference {
namespace {

template <typename T>
void cholesky(const Dense<T>& a, Dense<T>& factor) {
  bool failed = false;
  for (int64_t column = 0; column < a.rows; ++column) {
    for (int64_t row = column; row < a.rows; ++row) {
      T rest = a(row, column);
      for (int64_t k = 0; k < column; ++k) {
        rest -= factor(row, k) * conjugate(factor(column, k));
      }
      failed = failed || (row == column && !(std::real(rest) > 0));
      if (failed) {
        factor(row, column) = NAN;
      } else if (row == column) {
        factor(row, column) = std::sqrt(std::real(rest));
      } else {
        factor(row, column) = rest / std::real(factor(column, column));
      }
    }
  }
}

template <typename T>
void triangular_solve(const Node& node, const Dense<T>& a, const Dense<T>& b, Dense<T>& x) {
  const auto in_order = [&](int64_t step) { return node.upper ? a.rows - 1 - step : step; };
  for (int64_t column = 0; column < b.columns; ++column) {
    for (int64_t step = 0; step < a.rows; ++step) {
      const int64_t row = in_order(step);
      T rest = b(row, column);
      for (int64_t earlier = 0; earlier < step; ++earlier) {
        rest -= a(row, in_order(earlier)) * x(in_order(earlier), column);
      }
      x(row, column) = node.unit_diagonal ? rest : rest / a(row, row);
    }
  }
}

template <typename T>
void lu(Dense<T> a, Dense<T>& result) {
  const auto size = [](T x) { return std::fabs(std::real(x)) + std::fabs(std::imag(x)); };
  for (int64_t step = 0; step < std::min(a.rows, a.columns); ++step) {
    int64_t pivot = step;
    for (int64_t row = step; row < a.rows; ++row) {
      pivot = size(a(row, step)) > size(a(pivot, step)) ? row : pivot;
    }
    result(a.rows, step) = static_cast<double>(pivot);
    for (int64_t column = 0; column < a.columns; ++column) {
      std::swap(a(step, column), a(pivot, column));
    }
    for (int64_t row = step + 1; row < a.rows && a(step, step) != 0.0; ++row) {
      a(row, step) /= a(step, step);
      for (int64_t column = step + 1; column < a.columns; ++column) {
        a(row, column) -= a(row, step) * a(step, column);
      }
    }
  }
  result.insert(a, 0);
}

// Multiplies from the left by I - scale v vᴴ.
template <typename T>
void reflect(Dense<T>& matrix, const std::vector<T>& v, T scale) {
  for (int64_t column = 0; column < matrix.columns; ++column) {
    T along = 0;
    for (int64_t row = 0; row < matrix.rows; ++row) {
      along += conjugate(v[row]) * matrix(row, column);
    }
    for (int64_t row = 0; row < matrix.rows; ++row) {
      matrix(row, column) -= scale * v[row] * along;
    }
  }
}

template <typename T>
void qr(Dense<T> a, Dense<T>& result) {
  result.insert(householder(a), 0);
  for (int64_t row = 0; row < result.columns; ++row) {
    for (int64_t column = row; column < a.columns; ++column) {
      result(a.rows + column, row) = a(row, column);
    }
  }
}

template <typename T>
void make_hermitian(Dense<T>& a) {
  for (int64_t row = 0; row < a.rows; ++row) {
    a(row, row) = std::real(a(row, row));
    for (int64_t column = 0; column < row; ++column) {
      a(column, row) = conjugate(a(row, column));
    }
  }
}

template <typename T>
void factorise(Primitive primitive, Dense<T> a, Dense<T>& result) {
  if (primitive == Primitive::Eigh) {
    make_hermitian(a);
  }
  if (std::ranges::any_of(a.elements, [](T x) { return classify(x) != kFinite; })) {
    std::ranges::fill(result.elements, NAN);
    for (int64_t column = 0; primitive == Primitive::Lu && column < a.columns; ++column) {
      result(a.rows, column) = static_cast<double>(column < a.rows ? column : 0);
    }
  } else if (primitive == Primitive::Lu) {
    lu(a, result);
  } else if (primitive == Primitive::Qr) {
    qr(a, result);
  } else if (primitive == Primitive::Eigh) {
    eigh(a, result);
  } else {
    svd(a, result);
  }
}

template <typename T>
Dense<T> read_matrix(const Evaluation& eval, const Tensor& tensor, int64_t number) {
  Dense<T> matrix{tensor.shape()[tensor.shape().size() - 2], tensor.shape().back()};
  const int64_t size = std::ssize(matrix.elements);
  for (int64_t i = 0; i < size; ++i) {
    matrix.elements[i] = eval.read<T>(tensor, number * size + i);
  }
  return matrix;
}

template <typename T>
void run_batch(const Evaluation& eval) {
  int64_t written = 0;
  for (int64_t number = 0; written < eval.result.size(); ++number) {
    const Dense<T> a = read_matrix<T>(eval, eval.args[0], number);
    Dense<T> result = read_matrix<T>(eval, eval.result, number);
    if (eval.node.primitive == Primitive::Cholesky) {
      cholesky(a, result);
    } else if (eval.node.primitive == Primitive::TriangularSolve) {
      triangular_solve(eval.node, a, read_matrix<T>(eval, eval.args[1], number), result);
    } else {
      factorise(eval.node.primitive, a, result);
    }
    for (const T element : result.elements) {
      eval.write(written++, element);
    }
  }
}

}  // namespace

template <typename T>
Dense<T> householder(Dense<T>& a) {
  Dense<T> q_adjoint = Dense<T>::identity(a.rows);
  for (int64_t step = 0; step < std::min(a.rows, a.columns); ++step) {
    const T top = a(step, step);
    double below = 0;
    for (int64_t row = step + 1; row < a.rows; ++row) {
      below = std::hypot(below, std::abs(a(row, step)));
    }
    if (below == 0 && std::imag(top) == 0) {
      continue;
    }
    const double diagonal = -std::copysign(std::hypot(std::abs(top), below), std::real(top));
    std::vector<T> v(a.rows);
    for (int64_t row = step; row < a.rows; ++row) {
      v[row] = row == step ? 1 : a(row, step) / (top - diagonal);
    }
    const T scale = conjugate((diagonal - top) / diagonal);
    reflect(a, v, scale);
    reflect(q_adjoint, v, scale);
  }
  return q_adjoint.adjoint();
}

template Dense<double> householder(Dense<double>&);
template Dense<std::complex<double>> householder(Dense<std::complex<double>>&);

void run_matrix(const Evaluation& eval) {
  if (is_complex(eval.result.dtype)) {
    run_batch<std::complex<double>>(eval);
  } else {
    run_batch<double>(eval);
  }
}

}  // namespace nanhunt::reference
