// From a body to the kernel launches that compute it.
#pragma once

#include "cuda/kernel_queue.h"
#include "tensor/counts.h"

namespace nanhunt::cuda {

// Counts that the device has yet to produce, by their index in DeviceCounters.
struct PendingCounts {
  DType dtype = DType::Bool;
  size_t first = 0;

  Counts read(std::span<const Word> counters) const;
};

// Computes the tensor into the destination, which may be null, and counts its NaN and Inf.
PendingCounts write_and_count(KernelQueue& queue, const LazyTensor& lazy,
                              const Tensor& destination);

// The tensors are on the device. These throw Unsupported, perhaps with some work queued.
std::vector<PendingCounts> queue_body(KernelQueue& queue, const Body& body,
                                      std::span<const Tensor> operands,
                                      std::span<const Tensor> destinations);
Tensor queue_node(KernelQueue& queue, const Body& body, int slot, std::span<const Tensor> args);

}  // namespace nanhunt::cuda
