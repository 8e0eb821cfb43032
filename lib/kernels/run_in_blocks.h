// Running a body on any backend, block by block where that saves memory.
#pragma once

#include "graph/blocks.h"
#include "kernels/device.h"

namespace nanhunt {

// How to cut the body for this backend. Null if cutting would save no memory.
std::shared_ptr<const Blocks> blocks_to_run(Backend& backend, const Body& body);

// As Backend::run, one block after another. `blocks` may be null.
std::vector<Counts> run_in_blocks(Backend& backend, const Body& body, const Blocks* blocks,
                                  std::span<const Tensor> operands,
                                  std::span<const Tensor> destinations);

inline std::vector<Counts> run_in_blocks(Backend& backend, const Body& body,
                                         std::span<const Tensor> operands,
                                         std::span<const Tensor> destinations) {
  return run_in_blocks(backend, body, blocks_to_run(backend, body).get(), operands, destinations);
}

// The blocks of one body that were started on a device.
struct StartedBlocks {
  size_t output_count = 0;
  // For each block, which outputs of the whole body it counts. Empty if the body was not cut.
  std::vector<std::vector<size_t>> outputs{};

  size_t count() const { return std::max<size_t>(outputs.size(), 1); }
  // Merges count() completions into that of the whole body.
  Completion joined(std::span<Completion> completions) const;
};

// As Device::start.
StartedBlocks start_in_blocks(Device& device, const Body& body, const Blocks* blocks,
                              std::span<const Tensor> operands,
                              std::span<const Tensor> destinations);

}  // namespace nanhunt
