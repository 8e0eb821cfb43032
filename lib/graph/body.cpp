#include "graph/body.h"

#include <atomic>

#include "graph/limits.h"
#include "tensor/error.h"

namespace nanhunt {

TensorType infer_type(const Node& node, ArgTypes args) {
  const PrimitiveInfo& row = info(node.primitive);
  try {
    require(args.size() >= row.min_args && args.size() <= row.max_args, "it cannot take ",
            args.size(), " arguments");
    if (!args.empty()) {
      const DTypeInfo& first = info(args.front().dtype);
      require((first.family & row.types) != 0, "it cannot take ", first.name);
    }
    validate_shape(node.shape);
    TensorType type = row.type_rule(node, args);
    validate_shape(type.shape);
    return type;
  } catch (const Error& error) {
    fail("a '", row.name, "' node is malformed: ", error.what());
  }
}

uint64_t Body::fresh_id() {
  static std::atomic<uint64_t> next = 0;
  return next++;
}

int Body::add(Node node) {
  require(slot_count() - input_count_ < kMaxNodesInBody, "a body has more than ", kMaxNodesInBody,
          " nodes");
  std::vector<TensorType> args;
  args.reserve(node.args.size());
  for (const int slot : node.args) {
    require(slot >= 0 && slot < slot_count(), "a node reads slot ", slot, " before it is defined");
    args.push_back(types_[slot]);
  }
  types_.push_back(infer_type(node, args));
  nodes_.push_back(std::move(node));
  id_ = fresh_id();
  return slot_count() - 1;
}

void Body::add_output(int slot) {
  require(slot >= 0 && slot < slot_count(), "the output slot ", slot, " does not exist");
  outputs_.push_back(slot);
  id_ = fresh_id();
}

}  // namespace nanhunt
