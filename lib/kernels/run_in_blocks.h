// Running a body on any backend, block by block where that saves memory.
#pragma once

#include "graph/blocks.h"
#include "kernels/device.h"

namespace nanhunt {

// The blocks to run a body in on this backend. Null where it does as well with the whole.
std::shared_ptr<const Blocks> blocks_to_run(Backend& backend, const Body& body);

// As Backend::run, which is what it does without blocks.
std::vector<Counts> run_in_blocks(Backend& backend, const Body& body, const Blocks* blocks,
                                  std::span<const Tensor> operands,
                                  std::span<const Tensor> destinations);

inline std::vector<Counts> run_in_blocks(Backend& backend, const Body& body,
                                         std::span<const Tensor> operands,
                                         std::span<const Tensor> destinations) {
  return run_in_blocks(backend, body, blocks_to_run(backend, body).get(), operands, destinations);
}

// The bodies that a device was given for one.
struct StartedBlocks {
  size_t output_count = 0;
  // For each, the whole body's outputs that its counts belong to. Empty if it was not cut.
  std::vector<std::vector<size_t>> outputs{};

  size_t count() const { return std::max<size_t>(outputs.size(), 1); }
  // Takes as many completions as that.
  Completion joined(std::span<Completion> completions) const;
};

// As Device::start.
StartedBlocks start_in_blocks(Device& device, const Body& body, const Blocks* blocks,
                              std::span<const Tensor> operands,
                              std::span<const Tensor> destinations);

}  // namespace nanhunt
