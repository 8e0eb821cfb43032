// Single elements of a step, and the elements that each is computed from.
#pragma once

#include <list>

#include "blame/element_walk.h"

namespace nanhunt {

struct Element {
  Place place;           // No op for a leaf, and no slot for a result of an op without a body.
  int64_t position = 0;  // Row-major in the place; in a leaf, in its whole buffer.
  int value = kNone;     // The leaf or the result, where there is no slot.

  bool is_leaf() const { return place.op == kNone; }
  auto key() const { return std::tuple(place.op, place.slot, place.block, position, value); }
};

// Reads elements, and keeps the values of the last few ops. It throws Unavailable.
class Elements {
 public:
  explicit Elements(Replay& on) : replay(on), trace(on.trace()) {}

  Replay& replay;
  const Trace& trace;

  // Both look through operands: they give the element in the op or leaf that made it.
  Element of(const Place& place, int64_t position);
  Element of(const View& view, int64_t position);
  // An element of a whole node, in the first block that has it.
  Element in_block(const Place& whole, int64_t position);

  // The tensor that `element.position` is a position in.
  Tensor tensor(const Element& element);
  // For judging how usual the element is: its whole tensor, or an even sample of a large one.
  Tensor tensor_or_sample(const Element& element);
  double at(const Element& element) { return tensor(element).at(element.position); }
  DType dtype(const Element& element) const;
  // Null for a leaf, or an op without a body.
  const Node* node(const Element& element) const;
  bool is(const Element& element, Primitive primitive) const;

  // The functions below need an element that has a node.
  Tensor arg_tensor(const Element& element, size_t arg);
  // The positions in an argument that the element comes from.
  std::vector<int64_t> sources(const Element& element, size_t arg, bool chosen_only = true);
  Element arg(const Element& element, size_t arg, int64_t position);
  // For an element primitive.
  Element arg(const Element& element, size_t arg);
  // The one element that a move, a select, a conversion or a gather passes on, if there is one.
  std::optional<Element> copied_from(const Element& element);
  // Repeats copied_from() as far as it goes.
  Element behind_copies(Element element);
  // A literal, or a single number from outside the step that is neither data nor state.
  bool is_constant(const Element& element);

 private:
  BodyValues& values(const Place& place);
  Tensor sample_of_blocks(const Place& place);

  std::list<BodyValues> recent_;
  std::map<std::pair<int, int>, Tensor> samples_;  // By op and slot.
};

// The median of the finite magnitudes that are not 0, or 0 if there is none.
double typical_size(const Tensor& tensor);

// Whether the value is memory that nothing has written.
bool is_unwritten(const Trace& trace, int value);
// The first op that reads the leaf, or kNone.
int first_reader_of(const Trace& trace, int leaf);

}  // namespace nanhunt
