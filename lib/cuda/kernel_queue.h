// Queuing the kernels of one body. Nothing here waits for the device.
#pragma once

#include <functional>

#include "cuda/counters.h"
#include "cuda/lazy_tensor.h"

namespace nanhunt::cuda {

// Reads the closed counters, and throws KernelFault if a node would have raised.
using FaultTest = std::function<void(std::span<const Word> counters)>;

class KernelQueue {
 public:
  KernelQueue(Gpu& device, DeviceCounters& words, bool flushes)
      : gpu(device), counters(words), flush_denormals(flushes) {}

  Gpu& gpu;
  DeviceCounters& counters;
  const bool flush_denormals;
  std::vector<FaultTest> fault_tests;

  // Computes the tensor into the destination, and counts it in the tally. Either may be null.
  void write(const LazyTensor& lazy, const Tensor& destination, const Tensor& tally = {});
  // In new row-major memory.
  Tensor packed(const LazyTensor& lazy);
  // In any layout, and computed only if it must be.
  Tensor stored(const LazyTensor& lazy);

  // These may compute an argument and replace it by the stored result: when the Program would be
  // too large, or when broadcasting would recompute it many times.
  LazyTensor element(const Node& node, DType dtype, std::span<LazyTensor* const> args);
  LazyTensor view(LazyTensor& lazy, const Layout& view);

  LazyTensor apply(Primitive primitive, DType dtype, std::vector<LazyTensor> args);
  LazyTensor reshaped(LazyTensor lazy, const Shape& shape);
  LazyTensor converted(const LazyTensor& lazy, DType dtype) const;

 private:
  void store_if_repeated(LazyTensor& lazy, int64_t uses);
};

LazyTensor constant(DType dtype, double value, const Shape& shape);

Shape inverse_order(const Shape& order);

}  // namespace nanhunt::cuda
