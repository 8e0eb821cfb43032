// From a body to the work that computes it.
#pragma once

#include "cuda/kernel_queue.h"
#include "tensor/counts.h"

namespace nanhunt::cuda {

// Where the counts of a tensor will be in the counters.
struct PendingCounts {
  DType dtype = DType::Bool;
  size_t first = 0;

  Counts read(std::span<const Word> counters) const;
};

// Writes the formula to the destination, which may be null, and counts it.
PendingCounts write_and_count(KernelQueue& queue, const LazyTensor& lazy,
                              const Tensor& destination);

// The tensors are on the device. These throw Unsupported, perhaps with some work queued.
std::vector<PendingCounts> queue_body(KernelQueue& queue, const Body& body,
                                      std::span<const Tensor> operands,
                                      std::span<const Tensor> destinations);
Tensor queue_node(KernelQueue& queue, const Body& body, int slot, std::span<const Tensor> args);

}  // namespace nanhunt::cuda
