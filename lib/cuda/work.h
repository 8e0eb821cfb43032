// Queuing the kernels of one body. Nothing here waits for the device.
#pragma once

#include <functional>

#include "cuda/counters.h"
#include "cuda/formula.h"

namespace nanhunt::cuda {

// Reads the closed counters, and throws KernelFault if a node would have raised.
using FaultTest = std::function<void(std::span<const Word> counters)>;

class Work {
 public:
  Work(Gpu& device, DeviceCounters& words, bool flushes)
      : gpu(device), counters(words), flush_denormals(flushes) {}

  Gpu& gpu;
  DeviceCounters& counters;
  const bool flush_denormals;
  std::vector<FaultTest> fault_tests;

  // Computes the formula into the destination, and counts it in the tally. Either may be null.
  void write(const Formula& formula, const Tensor& destination, const Tensor& tally = {});
  // In new row-major memory.
  Tensor packed(const Formula& formula);
  // In any layout, and computed only if it must be.
  Tensor stored(const Formula& formula);

  // These store an argument, in place, where it would not fit or be computed many times over.
  Formula element(const Node& node, DType dtype, std::span<Formula* const> args);
  Formula view(Formula& formula, const Layout& view);

  Formula apply(Primitive primitive, DType dtype, std::vector<Formula> args);
  Formula reshaped(Formula formula, const Shape& shape);
  Formula converted(const Formula& formula, DType dtype) const;

 private:
  void store_if_repeated(Formula& formula, int64_t uses);
};

Formula constant(DType dtype, double value, const Shape& shape);

Shape inverse_order(const Shape& order);

}  // namespace nanhunt::cuda
