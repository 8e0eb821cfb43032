#include "diff/signature.h"

#include <algorithm>
#include <bit>

namespace nanhunt {
namespace {

uint64_t signature_of_attributes(const Node& node, bool flush_denormals) {
  uint64_t hash = mixed(static_cast<uint64_t>(node.primitive), static_cast<uint64_t>(node.dtype));
  hash = mixed(hash, is_integer(node.dtype) && node.integer
                         ? static_cast<uint64_t>(*node.integer)
                         : std::bit_cast<uint64_t>(node.value.real()));
  hash = mixed(hash, std::bit_cast<uint64_t>(node.value.imag()));
  for (const Shape* list :
       {&node.shape, &node.strides, &node.axes, &node.low, &node.high, &node.dilations}) {
    hash = mixed(hash, list->size());
    for (const int64_t entry : *list) {
      hash = mixed(hash, entry);
    }
  }
  for (const int64_t entry :
       {node.offset, node.groups, node.blank, int64_t{static_cast<uint8_t>(node.combine)},
        int64_t{static_cast<uint8_t>(node.out_of_range)}}) {
    hash = mixed(hash, entry);
  }
  for (const bool flag :
       {node.wrap, node.ignore_nan, node.descending, node.saturate, node.upper, node.unit_diagonal,
        node.full, node.inverse, node.tf32, flush_denormals}) {
    hash = mixed(hash, flag ? 1 : 0);
  }
  return hash;
}

}  // namespace

uint64_t signature_of(const Layout& layout) {
  uint64_t hash = mixed(layout.shape.size(), layout.offset);
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    hash =
        mixed(mixed(hash, layout.shape[axis]), layout.shape[axis] == 1 ? 0 : layout.strides[axis]);
  }
  return hash;
}

std::vector<uint64_t> BodySignatures::of_outputs(const Body& body,
                                                 std::span<const uint64_t> inputs) {
  const auto [entry, is_new] = attributes_.try_emplace(body.id());
  if (is_new) {
    for (const Node& node : body.nodes()) {
      entry->second.push_back(signature_of_attributes(node, body.flush_denormals));
    }
  }
  std::vector<uint64_t> slots(inputs.begin(), inputs.end());
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    const Node& node = body.node(slot);
    uint64_t hash = entry->second[slot - body.input_count()];
    if (node.primitive == Primitive::Convert && body.type(node.args[0]).dtype == node.dtype) {
      hash = slots[node.args[0]];
    } else if (node.primitive == Primitive::Add || node.primitive == Primitive::Mul) {
      const auto [low, high] = std::minmax(slots[node.args[0]], slots[node.args[1]]);
      hash = mixed(mixed(hash, low), high);
    } else {
      for (const int arg : node.args) {
        hash = mixed(hash, slots[arg]);
      }
    }
    slots.push_back(hash);
  }
  std::vector<uint64_t> outputs;
  outputs.reserve(body.outputs().size());
  for (const int slot : body.outputs()) {
    outputs.push_back(slots[slot]);
  }
  return outputs;
}

}  // namespace nanhunt
