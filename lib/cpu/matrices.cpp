// The matrix primitives: guards LAPACK against NaN, and packs its results.
#include "cpu/block_kernels.h"
#include "cpu/kernel_call.h"
#include "cpu/lapack.h"

namespace nanhunt::cpu {
namespace {

template <typename T>
T conjugate(T value) {
  if constexpr (kIsComplex<T>) {
    return std::conj(value);
  } else {
    return value;
  }
}

// One matrix of a row-major batch.
template <typename T>
struct RowMajor {
  int rows;
  int columns;
  T* data;

  RowMajor(const Tensor& batch, int64_t number)
      : rows(batch.shape()[batch.shape().size() - 2]),
        columns(batch.shape().back()),
        data(batch.data<T>() + number * rows * columns) {}

  T* row(int64_t number) const { return data + number * columns; }
  void fill(T value) const { std::fill(data, row(rows), value); }

  // Copies `part` in, from `first_row` down.
  void insert(const ColumnMajor<T>& part, int64_t first_row) const {
    for (int64_t i = 0; i < part.rows; ++i) {
      for (int64_t j = 0; j < part.columns; ++j) {
        row(first_row + i)[j] = part(i, j);
      }
    }
  }

  // With `hermitian`, only the lower triangle and the real part of the diagonal.
  ColumnMajor<T> for_lapack(bool hermitian) const {
    ColumnMajor<T> copy{rows, columns};
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < (hermitian ? i + 1 : columns); ++j) {
        copy(i, j) = hermitian && i == j ? std::real(row(i)[j]) : row(i)[j];
      }
    }
    return copy;
  }
};

// After a failure LAPACK has finished only the first `good` rows. Solves for the rest of those
// columns, and makes the others NaN.
template <typename T>
void finish_failed_cholesky(const RowMajor<T>& input, int good, const RowMajor<T>& result) {
  RowMajor<T> corner = result;
  corner.rows = good;
  ColumnMajor<T> rest{good, input.rows - good};
  for (int64_t i = 0; i < rest.columns; ++i) {
    std::transform(input.row(good + i), input.row(good + i) + good,
                   rest.elements.begin() + i * good, conjugate<T>);
  }
  if (good > 0) {
    Lapack<T>::solve(corner.for_lapack(true), rest, false, false);
  }
  for (int64_t i = 0; i < rest.columns; ++i) {
    const auto column = rest.elements.begin() + i * good;
    T* unfinished = std::transform(column, column + good, result.row(good + i), conjugate<T>);
    std::fill_n(unfinished, i + 1, NAN);
  }
}

template <typename T>
void cholesky(const RowMajor<T>& input, ColumnMajor<T>& a, const RowMajor<T>& result) {
  const int accepted = Lapack<T>::cholesky(a);
  result.insert(a, 0);
  int good = 0;
  // OpenBLAS lets a NaN pivot pass.
  while (good < accepted && std::real(a(good, good)) > 0) {
    ++good;
  }
  if (good < a.rows) {
    finish_failed_cholesky(input, good, result);
  }
}

template <typename T>
void lu(ColumnMajor<T>& a, const RowMajor<T>& result) {
  const std::vector<int> pivots = Lapack<T>::lu(a);
  result.insert(a, 0);
  std::ranges::transform(pivots, result.row(a.rows), [](int pivot) { return T(pivot - 1); });
}

template <typename T>
void qr(ColumnMajor<T>& a, const RowMajor<T>& result) {
  result.insert(Lapack<T>::qr(a, result.columns), 0);
  for (int column = 0; column < a.columns; ++column) {
    std::copy_n(&a(0, column), std::min(column + 1, result.columns), result.row(a.rows + column));
  }
}

// Appends the eigenvalues or singular values. Then fixes each vector's sign or phase, so that its
// largest entry among the first `leading` rows is positive.
template <typename T>
void finish_spectrum(const typename Lapack<T>::Reals& values, int leading,
                     const RowMajor<T>& result) {
  if (values.empty()) {
    result.fill(NAN);
    return;
  }
  std::ranges::copy(values, result.row(result.rows - 1));
  const int vectors = std::min(leading, result.columns);
  std::vector<T> largest(vectors);
  for (int64_t i = 0; i < leading; ++i) {
    std::transform(largest.begin(), largest.end(), result.row(i), largest.begin(),
                   [](T best, T x) { return std::norm(x) > std::norm(best) ? x : best; });
  }
  for (int64_t i = 0; i + 1 < result.rows; ++i) {
    for (int64_t j = 0; j < vectors; ++j) {
      result.row(i)[j] *= conjugate(largest[j]) / std::abs(largest[j]);
    }
  }
}

template <typename T>
void eigh(ColumnMajor<T>& a, const RowMajor<T>& result) {
  const auto values = Lapack<T>::eigh(a);
  result.insert(a, 0);
  finish_spectrum(values, a.rows, result);
}

template <typename T>
void svd(ColumnMajor<T>& a, const RowMajor<T>& result) {
  ColumnMajor<T> u{a.rows, std::min(a.rows, result.columns)};
  ColumnMajor<T> v_adjoint{std::min(a.columns, result.columns), a.columns};
  const auto values = Lapack<T>::svd(a, u, v_adjoint);
  result.insert(u, 0);
  for (int64_t i = 0; i < a.columns; ++i) {
    std::transform(&v_adjoint(0, i), &v_adjoint(0, i) + v_adjoint.rows, result.row(a.rows + i),
                   conjugate<T>);
  }
  finish_spectrum(values, a.rows, result);
}

template <typename T>
void factorise(Primitive primitive, ColumnMajor<T>& a, const RowMajor<T>& result) {
  result.fill(0);
  if (a.elements.empty()) {
    // An empty matrix has only a `full` basis to give, and the identity is one.
    for (int64_t i = 0; i < result.columns && primitive != Primitive::Lu; ++i) {
      result.row(i)[i] = 1;
    }
  } else if (std::ranges::any_of(a.elements, [](T x) { return classify(x) != kFinite; })) {
    result.fill(NAN);
    for (int i = 0; i < a.columns && primitive == Primitive::Lu; ++i) {
      result.row(a.rows)[i] = T(i < a.rows ? i : 0);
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
void run_one(const Node& node, std::span<const Tensor> args, const Tensor& results,
             int64_t number) {
  const bool hermitian = node.primitive == Primitive::Cholesky || node.primitive == Primitive::Eigh;
  const RowMajor<T> input(args[0], number);
  ColumnMajor<T> a = input.for_lapack(hermitian);
  const RowMajor<T> result(results, number);
  if (node.primitive == Primitive::Cholesky) {
    cholesky(input, a, result);
  } else if (node.primitive == Primitive::TriangularSolve) {
    ColumnMajor<T> b = RowMajor<T>(args[1], number).for_lapack(false);
    Lapack<T>::solve(a, b, node.upper, node.unit_diagonal);
    result.insert(b, 0);
  } else {
    factorise(node.primitive, a, result);
  }
}

void run_batch(const Node& node, ThreadPool& threads, std::span<const Tensor> args,
               const Tensor& results) {
  const Shape& shape = results.shape();
  const int64_t size = shape[shape.size() - 2] * shape.back();
  visit_compute_type(results.dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (InexactNumber<T>) {
      threads.split(results.size() / size, size * shape.back(), [&](int64_t begin, int64_t end) {
        for (int64_t number = begin; number < end; ++number) {
          run_one<T>(node, args, results, number);
        }
      });
    }
  });
}

}  // namespace

TensorRef plan_matrix(const KernelCall& call) {
  std::vector<TensorRef> args = call.args;
  for (TensorRef& arg : args) {
    arg = packed(call.plan, arg, arg.dtype);
  }
  TensorRef result = call.packed_result(call.type.dtype);
  call.plan.add_kernel(args, result, std::bind_front(run_batch, call.node));
  return result;
}

}  // namespace nanhunt::cpu
