#pragma once

#include <functional>

#include "graph/body.h"

namespace nanhunt {

// Shorthand for adding nodes to a body.
class NodeBuilder {
 public:
  explicit NodeBuilder(Body& body) : body_(body) {}

  const TensorType& type(int slot) const { return body_.type(slot); }
  int apply(Primitive primitive, std::vector<int> args);
  // A scalar of the same element type as `like`.
  int constant(int like, double value);
  int with_constant(Primitive primitive, int slot, double value);
  int convert(int slot, DType dtype);
  int zeros_like(int slot);
  int reshape(int slot, const Shape& shape);
  // The reduced axes stay, with size 1.
  int reduce(int slot, Combine combine, const Shape& axes);
  // 0, 1, 2, ... along the last axis of `like`, in its element type.
  int column_numbers(int like);
  // The identity matrix that fits the last two axes of `like`.
  int identity(int like);
  // A scalar: whether every element of the bool is true.
  int all(int slot);

 private:
  int iota(int64_t size);

  Body& body_;
};

// Adds nodes, and gives the slot to use in place of `slot`.
using SlotChange = std::function<int(NodeBuilder& nodes, int slot)>;
using NodeTest = std::function<bool(const Node&)>;

SlotChange shifted_by(double amount);
// Either bound may be infinite.
SlotChange clamped_to(double low, double high);

}  // namespace nanhunt
