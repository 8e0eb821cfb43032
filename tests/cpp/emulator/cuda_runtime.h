// The part of the CUDA runtime that the plug-in uses.
#pragma once

#include <algorithm>
#include <utility>

#include "emulator.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

inline void __syncthreads() {
  emulator::wait_at_barrier();
}
// NOLINTEND(bugprone-reserved-identifier)

#define CUDART_VERSION 13000
#define NANHUNT_DEVICE_KIND "emulated-cuda"
#define NANHUNT_CHECKED_ADDRESS(pointer) emulator::checked(pointer)

namespace emulator {

template <typename T>
T* checked(T* pointer) {
  return static_cast<T*>(host_address(pointer, sizeof(T), alignof(T)));
}

}  // namespace emulator

struct dim3 {
  unsigned x;
  explicit dim3(unsigned size = 1) : x(size) {}
};
inline dim3 threadIdx;
inline dim3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

inline unsigned long long atomicAdd(unsigned long long* word, unsigned long long value) {
  return std::exchange(*word, *word + value);
}
inline unsigned long long atomicMax(unsigned long long* word, unsigned long long value) {
  return std::exchange(*word, std::max(*word, value));
}

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInsufficientDriver = 35,
  cudaErrorNoDevice = 100,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorIllegalAddress = 700,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum cudaMemPoolAttr { cudaMemPoolAttrReleaseThreshold };
using cudaStream_t = struct CUstream_st*;
using cudaMemPool_t = struct CUmemPoolHandle_st*;

struct cudaDeviceProp {
  const char* name;
  size_t totalGlobalMem;
  int major;
  int minor;
  int multiProcessorCount;
  int memoryPoolsSupported;
};

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int device);
cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr attribute, void* value);
cudaError_t cudaMalloc(void** address, size_t bytes);
cudaError_t cudaFree(void* address);
cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t stream);
cudaError_t cudaFreeAsync(void* address, cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

namespace emulator {

// Turns a std::logic_error into a status, whose text is the error's.
cudaError_t status_of(const std::function<void()>& call);

}  // namespace emulator

template <typename Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t /*stream*/) {
  static_assert(sizeof(Argument) <= 4096, "a kernel's arguments may take 4 KiB");
  static_assert(std::is_trivially_copyable_v<Argument>);
  const auto& argument = *static_cast<const Argument*>(arguments[0]);
  return emulator::status_of(
      [&] { emulator::run_grid(grid.x, block.x, [&] { kernel(argument); }); });
}
