#include "kernels/run_in_blocks.h"

#include <algorithm>

#include "graph/chunks.h"

namespace nanhunt {
namespace {

// Calls launch(body, operands, destinations, outputs) for the flags, and then for each block.
template <typename Launch>
void launch_blocks(Backend& backend, const Body& body, const Blocks& blocks,
                   std::span<const Tensor> operands, std::span<const Tensor> destinations,
                   Launch launch) {
  std::vector<Tensor> given(operands.begin(), operands.end());
  if (Device* device = as_device(backend)) {
    std::ranges::transform(given, given.begin(),
                           [&](const Tensor& operand) { return device->to_device(operand); });
  }
  given.resize(body.slot_count());
  const auto parts_for = [&](const BodyCut& cut, int slot_count) {
    std::vector<Tensor> parts;
    for (int slot = 0; slot < slot_count; ++slot) {
      if (const std::optional<Box> box = given[slot] ? cut.part(slot) : std::nullopt) {
        parts.push_back(part_of(given[slot], *box));
      }
    }
    return parts;
  };
  for (const int flag : blocks.flags()) {
    const BodyCut cut = blocks.cut_for_flag(flag);
    given[flag] = backend.allocate(DType::Bool, body.type(flag).shape);
    launch(blocks.body_to_run(cut), parts_for(cut, body.input_count()), {given[flag]}, {});
  }
  for (int block = 0; block < blocks.count(); ++block) {
    const BodyCut cut = blocks.cut(block);
    const Body& small = blocks.body_to_run(cut);
    std::vector<Tensor> targets;
    std::vector<size_t> outputs;
    for (size_t output = 0; output < destinations.size(); ++output) {
      if (const std::optional<Box> box = blocks.output_part(block, output)) {
        targets.push_back(part_of(destinations[output], *box));
        outputs.push_back(output);
      }
    }
    // The remaining outputs belong to nodes that run only because they can raise.
    while (!destinations.empty() && targets.size() < small.outputs().size()) {
      const TensorType& type = small.type(small.outputs()[targets.size()]);
      targets.push_back(backend.allocate(type.dtype, type.shape));
    }
    launch(small, parts_for(cut, body.slot_count()), targets, std::move(outputs));
  }
}

void add_counts(const std::vector<Counts>& counts, const std::vector<size_t>& outputs,
                std::vector<Counts>& totals) {
  for (size_t i = 0; i < outputs.size() && i < counts.size(); ++i) {
    totals[outputs[i]].merge(counts[i]);
  }
}

}  // namespace

std::shared_ptr<const Blocks> blocks_to_run(Backend& backend, const Body& body) {
  const auto uses = [&](Primitive primitive) {
    return std::ranges::count(body.nodes(), primitive, &Node::primitive) > 0;
  };
  // Other bodies store no large intermediate: backends fuse element nodes, and recompute cheap
  // ones.
  const bool stores = uses(Primitive::Dot) || (uses(Primitive::Reduce) && uses(Primitive::Exp));
  return stores ? Blocks::of(body, block_elements(as_device(backend) != nullptr)) : nullptr;
}

std::vector<Counts> run_in_blocks(Backend& backend, const Body& body, const Blocks* blocks,
                                  std::span<const Tensor> operands,
                                  std::span<const Tensor> destinations) {
  if (blocks == nullptr) {
    return backend.run(body, operands, destinations);
  }
  std::vector<Counts> totals(destinations.size());
  launch_blocks(backend, body, *blocks, operands, destinations,
                [&](const Body& small, const std::vector<Tensor>& parts,
                    const std::vector<Tensor>& targets, const std::vector<size_t>& outputs) {
                  add_counts(backend.run(small, parts, targets), outputs, totals);
                });
  return totals;
}

StartedBlocks start_in_blocks(Device& device, const Body& body, const Blocks* blocks,
                              std::span<const Tensor> operands,
                              std::span<const Tensor> destinations) {
  StartedBlocks started{destinations.size()};
  if (blocks == nullptr) {
    device.start(body, operands, destinations);
    return started;
  }
  launch_blocks(device, body, *blocks, operands, destinations,
                [&](const Body& small, const std::vector<Tensor>& parts,
                    const std::vector<Tensor>& targets, std::vector<size_t> outputs) {
                  device.start(small, parts, targets);
                  started.outputs.push_back(std::move(outputs));
                });
  return started;
}

Completion StartedBlocks::joined(std::span<Completion> completions) const {
  if (outputs.empty()) {
    return std::move(completions.front());
  }
  Completion whole{std::vector<Counts>(output_count), std::nullopt};
  for (size_t i = 0; i < outputs.size() && !whole.fault; ++i) {
    whole.fault = completions[i].fault;
    add_counts(completions[i].counts, outputs[i], whole.counts);
  }
  return whole;
}

}  // namespace nanhunt
