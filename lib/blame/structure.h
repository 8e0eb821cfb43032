// Questions about the shape of the graph, which need no values.
#pragma once

#include <functional>

#include "blame/element_walk.h"

namespace nanhunt {

bool has_node(const Body* body, const std::function<bool(const Node&)>& test);
bool has_node(const Body* body, Primitive primitive);
bool only_converts(const Body* body);
// Whether the node is a maximum or a minimum, whose result is one of its arguments' elements.
bool picks_one(const Node& node);
// Whether the node has a finite limit that it reaches only by rounding, as exp and tanh have.
bool can_saturate(const Node& node);
// Whether the node is a matrix product or a convolution.
bool sums_products(const Node& node);

// In a gradient op such as grad * cos(x), tells the incoming gradient from the other factors.
class GradientFlow {
 public:
  explicit GradientFlow(const Trace& trace);

  // For each slot of the op's body, whether it is computed from the incoming gradient.
  std::vector<bool> slots(int op, const Body& body) const;
  // The same for a value that the op reads.
  bool is_incoming(int op, int value) const;

 private:
  const Trace& trace_;
  std::vector<bool> flows_;  // By op.
};

// The op that the user wrote: for a framework's gradient op its forward op, and else the op itself.
int written_op(const Trace& trace, int op);
// The forward ops of the function that a hand-written gradient op belongs to; else none.
std::vector<int> differentiated_ops(const Trace& trace, int op);

bool broadcasts_to(const Shape& from, const Shape& to);

// Whether the op only picks among its operands' elements, by a mask or by indexes.
bool is_selection(const Trace& trace, int op);
// Whether the op is a single product of two tensors.
bool is_plain_product(const Trace& trace, int op);

// Whether the user's line only calls the library that runs the op, as `optimizer.step()` and
// `model.fit(...)` do, so that no change to that line reaches it.
bool is_deep_in_library(const Trace& trace, int op);

// Where a tensor was computed, looking back through views and conversions, also across ops.
struct Source {
  Place place;         // A node, unless `node` is null.
  const Node* node{};  // Null for a leaf or an op without a body.
  int value = kNone;   // The last value that the search went through.
};
Source source_of(const Replay& replay, Place place);
Source source_of_arg(const Replay& replay, const Place& place, size_t arg);
bool is_constant(const Replay& replay, const Place& place);

// False if the value, or its recorded counts, show a number other than 0 and 1.
bool may_be_mask(Replay& replay, int value);
// Whether an operand holds only 0 and 1, and not because an activation has saturated or died.
// Throws Omitted if the trace has too little of it to tell.
bool is_mask(BodyValues& values, int slot);

// The operand that a slot merely views or converts, or kNone.
int operand_behind(const Body& body, int slot);

// For each value, whether it is computed from a leaf that passes the test, or has the role. The
// test gets null for a leaf that is no named input.
std::vector<bool> computed_from(const Trace& trace, const std::function<bool(const Input*)>& test);
std::vector<bool> computed_from(const Trace& trace, InputRole role);

}  // namespace nanhunt
