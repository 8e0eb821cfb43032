// Stands in for CUDA and cuBLAS, so that the plug-in's own kernels and host code run on a CPU.
//
// The device's addresses are none of the host's, so the host crashes on one. A kernel that reaches
// the host's memory, another device's, a freed buffer or beyond a buffer fails its launch, and so
// does one whose threads do not all meet a barrier. It shows nothing of a GPU's own maths, of races
// between blocks, or of speed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace emulator {

// What each device number stands for.
enum DeviceNumber : uint8_t {
  kPlain,
  kReversed,         // Runs blocks and threads last to first, to bring out a missing barrier.
  kSmallAndOld,      // Has 2 MiB, no memory pool and no bfloat16.
  kNanKernel,        // Every product's first element is NaN.
  kFlaky,            // Every second product's is.
  kImpreciseKernel,  // Every product's first element is too large by 1.
  kDeviceCount,
};

struct Counters {
  int64_t launches = 0;
  int64_t waits = 0;
  int64_t uploaded_bytes = 0;
  int64_t live_bytes = 0;
  int64_t products_of_16_bits = 0;
};

Counters& counters();
int current_device();
int64_t memory_of(int device);

// Null if the device has no room.
void* allocate(size_t bytes);
void release(void* address);
// Where the host keeps that memory of the current device. Throws std::logic_error if it is none.
void* host_address(const void* address, size_t bytes, size_t alignment);
bool is_device_address(const void* address);

// Throws std::logic_error for what a GPU would not survive.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void wait_at_barrier();

}  // namespace emulator
