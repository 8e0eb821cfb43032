// Launching a kernel, and reaching the device's memory from one.
//
// The tests run these kernels under an emulator. It asks for launches along x alone, static shared
// memory, no warp functions, and that every access to the device's memory goes through `at`.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <bit>

#include "cuda/kernels.h"

#ifndef NANHUNT_CHECKED_ADDRESS
#define NANHUNT_CHECKED_ADDRESS(pointer) (pointer)
#endif

namespace nanhunt::cuda {

template <typename T>
__device__ T& at(T* data, int64_t index) {
  return *NANHUNT_CHECKED_ADDRESS(data + index);
}

template <typename T>
__device__ T& element(const DeviceView& tensor, int64_t address) {
  return at(reinterpret_cast<T*>(tensor.buffer), address);
}

__device__ inline Word load(const DeviceView& tensor, int64_t position) {
  const int64_t address = tensor.locate(position);
  switch (tensor.element_bytes) {
    case 1:
      return element<uint8_t>(tensor, address);
    case 2:
      return element<uint16_t>(tensor, address);
    case 4:
      return element<uint32_t>(tensor, address);
    default:
      return element<Word>(tensor, address);
  }
}

__device__ inline void store(const DeviceView& tensor, int64_t position, Word word) {
  const int64_t address = tensor.locate(position);
  switch (tensor.element_bytes) {
    case 1:
      element<uint8_t>(tensor, address) = static_cast<uint8_t>(word);
      break;
    case 2:
      element<uint16_t>(tensor, address) = static_cast<uint16_t>(word);
      break;
    case 4:
      element<uint32_t>(tensor, address) = static_cast<uint32_t>(word);
      break;
    default:
      element<Word>(tensor, address) = word;
  }
}

__device__ inline int64_t thread_number() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ inline int64_t thread_count() {
  return int64_t{gridDim.x} * blockDim.x;
}

// A power of two.
inline int block_size_for(int64_t threads) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(threads, kBlockThreads)));
}

template <typename Job>
void launch_blocks(Gpu& gpu, void (*kernel)(Job), Job job, int64_t blocks, int block_size) {
  void* arguments[] = {&job};
  gpu.select();
  gpu.check(cudaLaunchKernel(kernel, dim3(static_cast<unsigned>(blocks)), dim3(block_size),
                             arguments, 0, nullptr));
}

// For a kernel whose threads step through the items by thread_count().
template <typename Job>
void launch_over(Gpu& gpu, void (*kernel)(Job), const Job& job, int64_t items) {
  constexpr int kBlocksPerMultiprocessor = 16;
  if (items > 0) {
    const int block_size = block_size_for(items);
    const int64_t most = int64_t{gpu.multiprocessors()} * kBlocksPerMultiprocessor;
    launch_blocks(gpu, kernel, job, std::min(divide_up(items, block_size), most), block_size);
  }
}

}  // namespace nanhunt::cuda
