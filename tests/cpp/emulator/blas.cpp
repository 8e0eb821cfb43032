// A product by columns, which refuses the arguments that cuBLAS's manual forbids.
#include <bit>
#include <stdexcept>
#include <vector>

#include "cublas_v2.h"
#include "kernels/conversions.h"

struct cublasContext {
  int device;
};

namespace emulator {
namespace {

void expect(bool condition, const char* otherwise) {
  if (!condition) {
    throw std::logic_error(otherwise);
  }
}

struct Factor {
  const void* data;
  cudaDataType type;
  bool transposed;
  int64_t leading;
  int64_t batch_stride;

  template <typename T>
  T stored(int64_t place) const {
    return *checked(static_cast<const T*>(data) + place);
  }

  double at(int64_t matrix, int64_t row, int64_t column, bool tf32) const {
    const int64_t place =
        matrix * batch_stride + (transposed ? row * leading + column : column * leading + row);
    switch (type) {
      case CUDA_R_16F:
        return nanhunt::widen_float(stored<nanhunt::Float16>(place));
      case CUDA_R_16BF:
        return nanhunt::widen_float(stored<nanhunt::BFloat16>(place));
      case CUDA_R_32F:
        return std::bit_cast<float>(stored<uint32_t>(place) & (tf32 ? 0xffffe000 : 0xffffffff));
      default:
        return stored<double>(place);
    }
  }
};

struct Product {
  Factor a;
  Factor b;
  int m;
  int n;
  int k;
  bool tf32;

  template <typename T>
  void compute(int64_t matrix, T* c, int64_t ldc) const {
    std::vector<T> left(int64_t{m} * k);
    for (int64_t i = 0; i < std::ssize(left); ++i) {
      left[i] = static_cast<T>(a.at(matrix, i % m, i / m, tf32));
    }
    std::vector<T> sums(m);
    for (int64_t column = 0; column < n; ++column) {
      std::ranges::fill(sums, 0);
      for (int64_t term = 0; term < k; ++term) {
        const auto factor = static_cast<T>(b.at(matrix, term, column, tf32));
        for (int64_t row = 0; row < m; ++row) {
          sums[row] += left[term * m + row] * factor;
        }
      }
      for (int64_t row = 0; row < m; ++row) {
        *checked(c + column * ldc + row) = sums[row];
      }
    }
  }
};

template <typename T>
void spoil(T& element) {
  static int64_t products = 0;
  if (current_device() == kNanKernel || (current_device() == kFlaky && products++ % 2 == 0)) {
    element = NAN;
  } else if (current_device() == kImpreciseKernel) {
    element += 1;
  }
}

template <typename T>
void compute_all(const Product& product, const void* alpha, const void* beta, void* c, int64_t ldc,
                 int64_t c_stride, int batch) {
  expect(*static_cast<const T*>(alpha) == 1 && *static_cast<const T*>(beta) == 0,
         "only alpha = 1 and beta = 0 are emulated");
  for (int64_t matrix = 0; matrix < batch; ++matrix) {
    product.compute(matrix, static_cast<T*>(c) + matrix * c_stride, ldc);
  }
  spoil(*checked(static_cast<T*>(c)));
}

}  // namespace
}  // namespace emulator

using namespace emulator;

const char* cublasGetStatusString(cublasStatus_t /*status*/) {
  return cudaGetErrorString(cudaErrorIllegalAddress);
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = new cublasContext{current_device()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_stride,
    const void* b, cudaDataType b_type, int ldb, long long b_stride, const void* beta, void* c,
    cudaDataType c_type, int ldc, long long c_stride, int batch, cublasComputeType_t compute,
    cublasGemmAlgo_t /*algorithm*/) {
  const cudaError_t status = status_of([&] {
    const bool wide = compute == CUBLAS_COMPUTE_64F;
    const bool tf32 = compute == CUBLAS_COMPUTE_32F_FAST_TF32;
    expect(handle->device == current_device(), "the handle is another device's");
    expect(m > 0 && n > 0 && k > 0 && batch > 0, "a product is empty");
    expect(lda >= (transa == CUBLAS_OP_N ? m : k) && ldb >= (transb == CUBLAS_OP_N ? k : n) &&
               ldc >= m,
           "a leading dimension is too small");
    expect(a_stride >= 0 && b_stride >= 0, "a stride is negative");
    expect(batch == 1 || c_stride >= int64_t{ldc} * n, "the results overlap");
    expect(a_type == b_type && c_type == (wide ? CUDA_R_64F : CUDA_R_32F) &&
               (a_type == CUDA_R_64F) == wide && (!tf32 || a_type == CUDA_R_32F) &&
               (a_type != CUDA_R_16BF || current_device() != kSmallAndOld),
           "the types are not supported together");
    counters().products_of_16_bits += a_type == CUDA_R_16F || a_type == CUDA_R_16BF ? 1 : 0;
    const Product product{{a, a_type, transa == CUBLAS_OP_T, lda, a_stride},
                          {b, b_type, transb == CUBLAS_OP_T, ldb, b_stride},
                          m,
                          n,
                          k,
                          tf32};
    (wide ? compute_all<double> : compute_all<float>)(product, alpha, beta, c, ldc, c_stride,
                                                      batch);
  });
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
