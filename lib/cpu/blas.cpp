#include "cpu/blas.h"

#include <cblas.h>

#include <climits>
#include <cstdlib>
#include <optional>
#include <string>

#include "tensor/error.h"

// OpenBLAS's own start-up, which runs only once. The shared library does not export it.
extern "C" __attribute__((weak)) void gotoblas_init();

namespace nanhunt::cpu {
namespace {

// Sets an environment variable and restores it on destruction, so that no child process inherits
// it.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* before = std::getenv(name)) {
      before_ = before;
    }
    setenv(name, value, 1);
  }
  ~ScopedVariable() {
    if (before_) {
      setenv(name_, before_->c_str(), 1);
    } else {
      unsetenv(name_);
    }
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

// OpenBLAS picks kernels by model number, and falls back to SSE3 on a CPU that is newer than it.
const char* core_by_features() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return "SkylakeX";
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return "Haswell";
  }
#endif
  return nullptr;
}

// Runs before OpenBLAS's constructor, which would start a thread for each core.
__attribute__((constructor(101))) void start_openblas() {
  const ScopedVariable threads("OPENBLAS_NUM_THREADS", "1");
  std::optional<ScopedVariable> core;
  if (core_by_features() != nullptr && std::getenv("OPENBLAS_CORETYPE") == nullptr) {
    core.emplace("OPENBLAS_CORETYPE", core_by_features());
  }
  if (gotoblas_init != nullptr) {
    gotoblas_init();
  }
  openblas_set_num_threads(1);
}

struct GemmOperand {
  CBLAS_TRANSPOSE transpose;
  int leading;

  explicit GemmOperand(const Matrix& matrix) {
    const bool plain = matrix.has_packed_rows();
    const Matrix stored = plain ? matrix : matrix.transposed();
    transpose = plain ? CblasNoTrans : CblasTrans;
    leading = static_cast<int>(stored.rows == 1 ? stored.columns : stored.row_stride);
  }
};

// Alpha is always 1: with 0, BLAS would skip the operands and lose their NaN.
template <typename T, typename Gemm>
void call_gemm(Gemm gemm, const Matrix& left, const Matrix& right, const Matrix& result,
               bool accumulate) {
  const GemmOperand a(left);
  const GemmOperand b(right);
  const T alpha = 1;
  const T beta = accumulate ? 1 : 0;
  const auto scalar = [](const T& value) {
    if constexpr (kIsComplex<T>) {
      return &value;
    } else {
      return value;
    }
  };
  gemm(CblasRowMajor, a.transpose, b.transpose, result.rows, result.columns, left.columns,
       scalar(alpha), reinterpret_cast<const T*>(left.data), a.leading,
       reinterpret_cast<const T*>(right.data), b.leading, scalar(beta),
       reinterpret_cast<T*>(result.data), GemmOperand(result).leading);
}

// Unsigned, so that it wraps.
void multiply_integers(const Matrix& left, const Matrix& right, const Matrix& result,
                       bool accumulate) {
  const auto* a = reinterpret_cast<const uint64_t*>(left.data);
  const auto* b = reinterpret_cast<const uint64_t*>(right.data);
  for (int64_t row = 0; row < result.rows; ++row) {
    auto* sums = reinterpret_cast<uint64_t*>(result.at(row, 0));
    if (!accumulate) {
      std::fill_n(sums, result.columns, 0);
    }
    for (int64_t k = 0; k < left.columns; ++k) {
      const uint64_t factor = a[row * left.row_stride + k * left.column_stride];
      for (int64_t column = 0; column < result.columns; ++column) {
        sums[column] += factor * b[k * right.row_stride + column * right.column_stride];
      }
    }
  }
}

}  // namespace

bool Matrix::has_packed_rows() const {
  return (columns == 1 || column_stride == 1) &&
         (rows == 1 || (row_stride >= columns && row_stride <= INT_MAX));
}

bool suits_blas(const Layout& layout) {
  const size_t last = layout.shape.size() - 1;
  require(layout.shape[last - 1] <= INT_MAX && layout.shape[last] <= INT_MAX,
          "a matrix has more than 2^31 rows or columns");
  const Matrix matrix{nullptr,
                      DType::Float32,
                      layout.shape[last - 1],
                      layout.shape[last],
                      layout.strides[last - 1],
                      layout.strides[last]};
  return matrix.has_packed_rows() || matrix.transposed().has_packed_rows();
}

void multiply(const Matrix& left, const Matrix& right, const Matrix& result, bool accumulate) {
  if (!result.has_packed_rows()) {
    return multiply(right.transposed(), left.transposed(), result.transposed(), accumulate);
  }
  switch (result.dtype) {
    case DType::Float32:
      return call_gemm<float>(cblas_sgemm, left, right, result, accumulate);
    case DType::Float64:
      return call_gemm<double>(cblas_dgemm, left, right, result, accumulate);
    case DType::Complex64:
      return call_gemm<std::complex<float>>(cblas_cgemm, left, right, result, accumulate);
    case DType::Complex128:
      return call_gemm<std::complex<double>>(cblas_zgemm, left, right, result, accumulate);
    default:
      return multiply_integers(left, right, result, accumulate);
  }
}

}  // namespace nanhunt::cpu
