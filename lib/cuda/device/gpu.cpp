#include "cuda/gpu.h"

#include <cublas_v2.h>
#include <cuda_runtime.h>

#include "tensor/error.h"

#ifndef NANHUNT_DEVICE_KIND
#define NANHUNT_DEVICE_KIND "cuda"
#endif

namespace nanhunt::cuda {
namespace {

constexpr cudaStream_t kStream = nullptr;

std::string release_text(int version) {
  return cat(version / 1000, ".", version % 1000 / 10);
}

int count_gpus() {
  int driver = 0;
  // Without this test, the runtime reports a missing driver as one that is too old.
  require(cudaDriverGetVersion(&driver) == cudaSuccess && driver > 0,
          "this machine has no NVIDIA driver, so CUDA cannot run; use --device cpu");
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  require(status != cudaErrorInsufficientDriver, "the NVIDIA driver supports CUDA ",
          release_text(driver), ", but this nanhunt was built for CUDA ",
          release_text(CUDART_VERSION));
  require(status == cudaSuccess || status == cudaErrorNoDevice,
          "CUDA cannot start: ", cudaGetErrorString(status));
  require(status == cudaSuccess && count > 0,
          "the NVIDIA driver finds no GPU; check CUDA_VISIBLE_DEVICES, or use --device cpu");
  return count;
}

cudaDataType data_type(DType dtype) {
  switch (dtype) {
    case DType::Float64:
      return CUDA_R_64F;
    case DType::Float16:
      return CUDA_R_16F;
    case DType::BFloat16:
      return CUDA_R_16BF;
    default:
      return CUDA_R_32F;
  }
}

cublasComputeType_t blas_compute_type(const MatrixProduct& product) {
  if (product.dtype == DType::Float64) {
    return CUBLAS_COMPUTE_64F;
  }
  const bool tf32 = product.tf32 && product.dtype == DType::Float32;
  return tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
}

cublasOperation_t operation(const Matrices& matrices) {
  return matrices.by_columns ? CUBLAS_OP_T : CUBLAS_OP_N;
}

}  // namespace

// The deleter of device memory. holds() recognises a device tensor by it.
struct Gpu::Release {
  std::shared_ptr<const Gpu> gpu;

  // An error here comes back from the next call that can report it.
  void operator()(std::byte* memory) const {
    cudaSetDevice(gpu->number_);
    if (gpu->pooled_) {
      cudaFreeAsync(memory, kStream);
    } else {
      cudaFree(memory);
    }
  }
};

Gpu::Gpu(int number) : number_(number), name_(cat(NANHUNT_DEVICE_KIND, ":", number)) {
  const int count = count_gpus();
  require(number < count, "there is no CUDA device ", number, "; ",
          count == 1 ? "the only GPU is cuda:0" : cat("the GPUs are cuda:0 to cuda:", count - 1));
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, number));
  model_ = properties.name;
  memory_ = static_cast<int64_t>(properties.totalGlobalMem);
  multiprocessors_ = properties.multiProcessorCount;
  capability_ = properties.major * 10 + properties.minor;
  pooled_ = properties.memoryPoolsSupported != 0;
  select();
  if (pooled_) {
    // By default the pool hands its memory back to the driver at every wait.
    cudaMemPool_t pool = nullptr;
    uint64_t kept_bytes = UINT64_MAX;
    check(cudaDeviceGetDefaultMemPool(&pool, number));
    check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes));
  }
  // Created now, because cuBLAS needs memory that the pool may have taken later.
  const cublasStatus_t status = cublasCreate(&blas_);
  check(status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaSuccess);
  require(status == CUBLAS_STATUS_SUCCESS, "cuBLAS cannot start on ", name_, ": ",
          cublasGetStatusString(status));
}

Gpu::~Gpu() {
  cudaSetDevice(number_);
  cublasDestroy(blas_);
}

void Gpu::select() const {
  check(cudaSetDevice(number_));
}

void Gpu::check(int status) const {
  if (status == cudaSuccess) {
    return;
  }
  require(status != cudaErrorMemoryAllocation, name_, " has too little free memory for this step (",
          memory_ >> 20, " MiB in all); use a GPU with more, or --device cpu");
  const bool other_build =
      status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion;
  require(!other_build, "this nanhunt has no code for ", name_, " (", model_,
          "); build it with -DNANHUNT_CUDA_ARCHITECTURES=", capability_);
  fail(name_, " failed: ", cudaGetErrorString(static_cast<cudaError_t>(status)));
}

Tensor Gpu::allocate(DType dtype, const Shape& shape) {
  select();
  const size_t bytes = std::max<int64_t>(element_count(shape), 1) * info(dtype).bytes;
  void* memory = nullptr;
  check(pooled_ ? cudaMallocAsync(&memory, bytes, kStream) : cudaMalloc(&memory, bytes));
  return {dtype,
          Layout::row_major(shape),
          {static_cast<std::byte*>(memory), Release{shared_from_this()}}};
}

bool Gpu::holds(const Tensor& tensor) const {
  const Release* release = std::get_deleter<Release>(tensor.memory);
  return release != nullptr && release->gpu.get() == this;
}

void Gpu::zero(void* data, int64_t bytes) {
  select();
  check(cudaMemsetAsync(data, 0, bytes, kStream));
}

// The host's memory is pageable, so the runtime has copied it when the call returns.
void Gpu::upload(void* to, const void* from, int64_t bytes) {
  select();
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, kStream));
}

void Gpu::download(void* to, const void* from, int64_t bytes) {
  select();
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, kStream));
  check(cudaStreamSynchronize(kStream));
}

// cuBLAS reads by columns, so it sees each matrix transposed, and is given right times left.
void Gpu::multiply(const MatrixProduct& product) {
  select();
  static constexpr float kSingleFactors[] = {1, 0};
  static constexpr double kDoubleFactors[] = {1, 0};
  const bool wide = product.dtype == DType::Float64;
  const void* one = wide ? static_cast<const void*>(&kDoubleFactors[0]) : &kSingleFactors[0];
  const void* zero = wide ? static_cast<const void*>(&kDoubleFactors[1]) : &kSingleFactors[1];
  const cudaDataType factors = data_type(product.dtype);
  const cudaDataType results = wide ? CUDA_R_64F : CUDA_R_32F;
  const Matrices& a = product.right;
  const Matrices& b = product.left;
  const cublasStatus_t status =
      product.batch == 1
          ? cublasGemmEx(blas_, operation(a), operation(b), product.columns, product.rows,
                         product.depth, one, a.data, factors, a.leading, b.data, factors, b.leading,
                         zero, product.result, results, product.columns, blas_compute_type(product),
                         CUBLAS_GEMM_DEFAULT)
          : cublasGemmStridedBatchedEx(blas_, operation(a), operation(b), product.columns,
                                       product.rows, product.depth, one, a.data, factors, a.leading,
                                       a.batch_stride, b.data, factors, b.leading, b.batch_stride,
                                       zero, product.result, results, product.columns,
                                       int64_t{product.rows} * product.columns, product.batch,
                                       blas_compute_type(product), CUBLAS_GEMM_DEFAULT);
  check(status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaSuccess);
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail("cuBLAS failed on ", name_, ": ", cublasGetStatusString(status));
  }
}

}  // namespace nanhunt::cuda
