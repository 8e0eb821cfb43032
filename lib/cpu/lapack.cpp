#include "cpu/lapack.h"

#include <cblas.h>

#include <algorithm>
#include <climits>
#include <tuple>

#include "tensor/dtype.h"
#include "tensor/error.h"

// Fortran takes every argument by address, and the length of each string after them all. Data is
// declared as void*, so that one declaration serves all four types.
extern "C" {
using Int = const int*;
using Text = const char*;
using Potrf = void(Text, Int, void*, Int, int*, size_t);
using Getrf = void(Int, Int, void*, Int, int*, int*);
using Geqrf = void(Int, Int, void*, Int, void*, void*, Int, int*);
using Orgqr = void(Int, Int, Int, void*, Int, void*, void*, Int, int*);
using Syevd = void(Text, Text, Int, void*, Int, void*, void*, Int, int*, Int, int*, size_t, size_t);
using Heevd = void(Text, Text, Int, void*, Int, void*, void*, Int, void*, Int, int*, Int, int*,
                   size_t, size_t);
using RealGesdd = void(Text, Int, Int, void*, Int, void*, void*, Int, void*, Int, void*, Int, int*,
                       int*, size_t);
using ComplexGesdd = void(Text, Int, Int, void*, Int, void*, void*, Int, void*, Int, void*, Int,
                          void*, int*, int*, size_t);
// NOLINTBEGIN(bugprone-reserved-identifier): the names are LAPACK's and libgfortran's.
Potrf spotrf_, dpotrf_, cpotrf_, zpotrf_;
Getrf sgetrf_, dgetrf_, cgetrf_, zgetrf_;
Geqrf sgeqrf_, dgeqrf_, cgeqrf_, zgeqrf_;
Orgqr sorgqr_, dorgqr_, cungqr_, zungqr_;
Syevd ssyevd_, dsyevd_;
Heevd cheevd_, zheevd_;
RealGesdd sgesdd_, dgesdd_;
ComplexGesdd cgesdd_, zgesdd_;

// All that these routines need of libgfortran. With it here, the command does not depend on that.
__attribute__((weak)) void _gfortran_concat_string(size_t room, char* joined, size_t first_length,
                                                   Text first, size_t second_length, Text second) {
  std::string text = std::string(first, first_length) + std::string(second, second_length);
  text.resize(room, ' ');
  text.copy(joined, room);
}
// NOLINTEND(bugprone-reserved-identifier)
}

namespace nanhunt::cpu {
namespace {

template <typename T>
constexpr bool kIsSingle = sizeof(std::real(T{})) == sizeof(float);

// Of the routines for float, double, complex float and complex double, the one for T.
template <typename T, typename... Routines>
auto routine_for(Routines*... routines) {
  return std::get<(kIsComplex<T> ? 2 : 0) + (kIsSingle<T> ? 0 : 1)>(std::tuple(routines...));
}

int work_size(double wanted) {
  require(wanted < INT_MAX, "a matrix is too large to factorise");
  return static_cast<int>(wanted);
}

// Calls routine(work, &size) twice: to ask how much room it wants, and with that room.
template <typename T, typename Routine>
void with_workspace(const Routine& routine) {
  T wanted = 0;
  int size = -1;
  routine(&wanted, &size);
  // The answer is a float, which may have been rounded down.
  size = work_size(std::real(wanted) * 1.001 + 1);
  std::vector<T> work(size);
  routine(work.data(), &size);
}

}  // namespace

template <typename T>
int Lapack<T>::cholesky(Matrix& a) {
  int status = 0;
  routine_for<T>(spotrf_, dpotrf_, cpotrf_, zpotrf_)("L", &a.rows, a.elements.data(), &a.rows,
                                                     &status, 1);
  return status > 0 ? status - 1 : a.rows;
}

template <typename T>
void Lapack<T>::solve(const Matrix& a, Matrix& b, bool upper, bool unit_diagonal) {
  const auto call = [&](auto alpha) {
    routine_for<T>(cblas_strsm, cblas_dtrsm, cblas_ctrsm, cblas_ztrsm)(
        CblasColMajor, CblasLeft, upper ? CblasUpper : CblasLower, CblasNoTrans,
        unit_diagonal ? CblasUnit : CblasNonUnit, b.rows, b.columns, alpha, a.elements.data(),
        a.rows, b.elements.data(), b.rows);
  };
  const T one = 1;
  if constexpr (kIsComplex<T>) {
    call(&one);
  } else {
    call(one);
  }
}

template <typename T>
std::vector<int> Lapack<T>::lu(Matrix& a) {
  std::vector<int> pivots(std::min(a.rows, a.columns));
  int status = 0;
  routine_for<T>(sgetrf_, dgetrf_, cgetrf_, zgetrf_)(&a.rows, &a.columns, a.elements.data(),
                                                     &a.rows, pivots.data(), &status);
  return pivots;
}

template <typename T>
ColumnMajor<T> Lapack<T>::qr(Matrix& a, int width) {
  const int steps = std::min(a.rows, a.columns);
  std::vector<T> scales(steps);
  int status = 0;
  with_workspace<T>([&](T* work, int* size) {
    routine_for<T>(sgeqrf_, dgeqrf_, cgeqrf_, zgeqrf_)(&a.rows, &a.columns, a.elements.data(),
                                                       &a.rows, scales.data(), work, size, &status);
  });
  Matrix q{a.rows, width};
  std::copy_n(a.elements.begin(), int64_t{a.rows} * steps, q.elements.begin());
  with_workspace<T>([&](T* work, int* size) {
    routine_for<T>(sorgqr_, dorgqr_, cungqr_, zungqr_)(&q.rows, &width, &steps, q.elements.data(),
                                                       &q.rows, scales.data(), work, size, &status);
  });
  return q;
}

template <typename T>
typename Lapack<T>::Reals Lapack<T>::eigh(Matrix& a) {
  const double side = a.rows;
  const int real_size = work_size(1 + 5 * side + 2 * side * side);
  const int integer_size = work_size(3 + 5 * side);
  Reals values(a.rows);
  Reals reals(kIsComplex<T> ? real_size : 0);
  std::vector<int> integers(integer_size);
  int status = 0;
  const auto routine = routine_for<T>(ssyevd_, dsyevd_, cheevd_, zheevd_);
  with_workspace<T>([&](T* work, int* size) {
    if constexpr (kIsComplex<T>) {
      routine("V", "L", &a.rows, a.elements.data(), &a.rows, values.data(), work, size,
              reals.data(), &real_size, integers.data(), &integer_size, &status, 1, 1);
    } else {
      routine("V", "L", &a.rows, a.elements.data(), &a.rows, values.data(), work, size,
              integers.data(), &integer_size, &status, 1, 1);
    }
  });
  return status == 0 ? values : Reals();
}

template <typename T>
typename Lapack<T>::Reals Lapack<T>::svd(Matrix& a, Matrix& u, Matrix& v_adjoint) {
  const int64_t shorter = std::min(a.rows, a.columns);
  const int64_t longer = std::max(a.rows, a.columns);
  work_size(static_cast<double>(5 * shorter * shorter + 7 * shorter + longer));
  const char* job = u.columns == a.rows && v_adjoint.rows == a.columns ? "A" : "S";
  Reals values(shorter);
  Reals reals(kIsComplex<T> ? shorter * (5 * shorter + 2 * longer + 7) : 0);
  std::vector<int> integers(8 * shorter);
  int status = 0;
  const auto routine = routine_for<T>(sgesdd_, dgesdd_, cgesdd_, zgesdd_);
  with_workspace<T>([&](T* work, int* size) {
    const auto call = [&](auto... real_work) {
      routine(job, &a.rows, &a.columns, a.elements.data(), &a.rows, values.data(),
              u.elements.data(), &u.rows, v_adjoint.elements.data(), &v_adjoint.rows, work, size,
              real_work..., integers.data(), &status, 1);
    };
    if constexpr (kIsComplex<T>) {
      call(reals.data());
    } else {
      call();
    }
  });
  return status == 0 ? values : Reals();
}

template struct Lapack<float>;
template struct Lapack<double>;
template struct Lapack<std::complex<float>>;
template struct Lapack<std::complex<double>>;

}  // namespace nanhunt::cpu
