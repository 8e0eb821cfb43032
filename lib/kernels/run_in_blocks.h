// Running a body on any backend, block by block where that saves memory.
#pragma once

#include "graph/blocks.h"
#include "kernels/device.h"

namespace nanhunt {

// As Backend::run.
std::vector<Counts> run_in_blocks(Backend& backend, const Body& body,
                                  std::span<const Tensor> operands,
                                  std::span<const Tensor> destinations);
// The same, in blocks of a given size.
std::vector<Counts> run_in_blocks(Backend& backend, const Body& body,
                                  std::span<const Tensor> operands,
                                  std::span<const Tensor> destinations, int64_t elements);

// The bodies that a device was given for one.
struct Started {
  size_t output_count = 0;
  // For each, the whole body's outputs that its counts belong to. Empty if it was not cut.
  std::vector<std::vector<size_t>> outputs{};

  size_t count() const { return std::max<size_t>(outputs.size(), 1); }
  // Takes as many completions as that.
  Completion joined(std::span<Completion> completions) const;
};

// As Device::start.
Started start_in_blocks(Device& device, const Body& body, std::span<const Tensor> operands,
                        std::span<const Tensor> destinations,
                        int64_t elements = block_elements(true));

}  // namespace nanhunt
