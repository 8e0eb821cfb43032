// The emulator must refuse what a GPU would not survive, or the kernels' tests show little.
#include <doctest/doctest.h>

#include <array>
#include <string>

#include "cuda_runtime.h"

namespace {

using emulator::checked;
constexpr int kThreads = 8;

struct DeviceInts {
  int* data = nullptr;

  explicit DeviceInts(int device) {
    cudaSetDevice(device);
    cudaMalloc(reinterpret_cast<void**>(&data), kThreads * sizeof(int));
  }
  ~DeviceInts() { cudaFree(data); }
};

// Empty if it went well.
std::string failure_of(void (*kernel)(int*), int* data) {
  void* arguments[] = {&data};
  const cudaError_t status =
      cudaLaunchKernel(kernel, dim3(1), dim3(kThreads), arguments, 0, nullptr);
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

__global__ void write_own(int* data) {
  *checked(data + threadIdx.x) = 1;
}

// Each thread reads what the one before it wrote.
template <bool kWithBarrier>
__global__ void pass_on(int* data) {
  __shared__ int shared[kThreads];
  shared[threadIdx.x] = 0;
  __syncthreads();
  shared[threadIdx.x] = 1;
  if (kWithBarrier) {
    __syncthreads();
  }
  *checked(data + threadIdx.x) = shared[threadIdx.x == 0 ? 0 : threadIdx.x - 1];
}

template <unsigned kThread>
__global__ void meet_alone(int* /*data*/) {
  if (threadIdx.x == kThread) {
    __syncthreads();
  }
}

bool gives_ones(void (*kernel)(int*), int device) {
  const DeviceInts ints(device);
  REQUIRE(failure_of(kernel, ints.data) == "");
  std::array<int, kThreads> values{};
  cudaMemcpyAsync(values.data(), ints.data, sizeof(values), cudaMemcpyDeviceToHost, nullptr);
  return std::ranges::count(values, 1) == kThreads;
}

}  // namespace

TEST_CASE("the emulator shows a missing barrier in one of its orders") {
  CHECK(gives_ones(pass_on<true>, emulator::kPlain));
  CHECK(gives_ones(pass_on<true>, emulator::kReversed));
  CHECK(gives_ones(pass_on<false>, emulator::kPlain));
  CHECK_FALSE(gives_ones(pass_on<false>, emulator::kReversed));
}

TEST_CASE("the emulator refuses a barrier that only some threads meet") {
  CHECK(failure_of(meet_alone<0>, nullptr) == "only some threads of a block met a barrier");
  CHECK(failure_of(meet_alone<3>, nullptr) == "only some threads of a block met a barrier");
}

TEST_CASE("the emulator refuses memory that is not the kernel's") {
  int* freed = DeviceInts(emulator::kPlain).data;
  const DeviceInts ints(emulator::kPlain);
  std::array<int, kThreads> host{};
  CHECK(failure_of(write_own, ints.data) == "");
  CHECK(failure_of(write_own, ints.data + 1) == "the device reached outside a buffer");
  CHECK(failure_of(write_own, ints.data - 1) == "the device reached outside a buffer");
  CHECK(failure_of(write_own, host.data()) == "the device was given the host's memory");
  CHECK(failure_of(write_own, freed) == "the device was given a freed buffer");
  cudaSetDevice(emulator::kReversed);
  CHECK(failure_of(write_own, ints.data) == "the device was given another device's memory");
  cudaSetDevice(emulator::kPlain);
}
