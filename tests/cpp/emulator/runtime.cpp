#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda_runtime.h"

namespace emulator {
namespace {

int selected_device = 0;
std::string last_failure;

// NANHUNT_EMULATED_DRIVER may be "missing", "old" or "without-devices".
bool driver_is(std::string_view state) {
  const char* value = std::getenv("NANHUNT_EMULATED_DRIVER");
  return value != nullptr && value == state;
}

void require_pool() {
  if (selected_device == kSmallAndOld) {
    throw std::logic_error("the device has no memory pool");
  }
}

}  // namespace

Counters& counters() {
  static Counters all;
  return all;
}

int current_device() {
  return selected_device;
}

cudaError_t status_of(const std::function<void()>& call) {
  try {
    call();
    return cudaSuccess;
  } catch (const std::logic_error& error) {
    last_failure = error.what();
    return cudaErrorIllegalAddress;
  }
}

}  // namespace emulator

using namespace emulator;

const char* cudaGetErrorString(cudaError_t /*error*/) {
  return last_failure.c_str();
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_is("old") ? 12040 : CUDART_VERSION;
  if (driver_is("missing")) {
    *version = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (driver_is("missing") || driver_is("old")) {
    return cudaErrorInsufficientDriver;
  }
  if (driver_is("without-devices")) {
    return cudaErrorNoDevice;
  }
  *count = kDeviceCount;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  const bool old = device == kSmallAndOld;
  *properties = {.name = "emulator",
                 .totalGlobalMem = static_cast<size_t>(memory_of(device)),
                 .major = old ? 7 : 9,
                 .minor = old ? 5 : 0,
                 .multiProcessorCount = 1,
                 .memoryPoolsSupported = old ? 0 : 1};
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  selected_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* /*pool*/, int /*device*/) {
  return status_of(require_pool);
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*attribute*/,
                                    void* /*value*/) {
  return status_of(require_pool);
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = allocate(bytes);
  return *address == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

// Its caller cannot report a status, so a bad address ends the program.
cudaError_t cudaFree(void* address) {
  release(address);
  return cudaSuccess;
}

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t /*stream*/) {
  const cudaError_t status = status_of(require_pool);
  return status == cudaSuccess ? cudaMalloc(address, bytes) : status;
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t /*stream*/) {
  require_pool();
  return cudaFree(address);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t /*stream*/) {
  return status_of([&] { std::memset(host_address(address, bytes, 1), value, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t /*stream*/) {
  return status_of([&] {
    if (is_device_address(kind == cudaMemcpyHostToDevice ? from : to)) {
      throw std::logic_error("a copy has the wrong direction");
    }
    if (kind == cudaMemcpyHostToDevice) {
      std::memcpy(host_address(to, bytes, 1), from, bytes);
      counters().uploaded_bytes += static_cast<int64_t>(bytes);
    } else {
      std::memcpy(to, host_address(from, bytes, 1), bytes);
    }
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) {
  ++counters().waits;
  return cudaSuccess;
}
