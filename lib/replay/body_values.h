#pragma once

#include "graph/blocks.h"
#include "replay/replay.h"

namespace nanhunt {

// A tensor inside an op: a slot of its body. With a block, it is that block's part of the tensor,
// and positions and marks count from the part's own first element.
struct Place {
  int op = kNone;
  int slot = kNone;
  int block = kNone;

  Place with_slot(int other) const { return {op, other, block}; }
};

// The values inside one op, or inside one of its blocks, each computed when it is first asked for.
// Whatever goes through all elements should do so block by block, since the whole values of an
// attention need memory by the square of its length.
class BodyValues {
 public:
  // The op must have a body.
  BodyValues(Replay& replay, int op, int block = kNone);
  BodyValues(Replay& replay, const Place& place) : BodyValues(replay, place.op, place.block) {}

  int op() const { return op_; }
  int block() const { return block_; }
  Place place(int slot) const { return {op_, slot, block_}; }
  // A block's body has the slots of the whole, with smaller shapes and no outputs.
  const Body& body() const { return block_body_ ? *block_body_ : *whole_; }
  const Body& whole_body() const { return *whole_; }
  Replay& replay() const { return replay_; }

  // Just kNone for a body that is small, or cannot be cut.
  std::vector<int> blocks() const;
  // Goes on with another block, and drops the values of this one.
  void open(int block);
  // Opens one block after another, until the test holds.
  bool in_any_block(const std::function<bool()>& test);
  // The open block's part of a slot. It has no elements if the block does not need the slot.
  Box part(int slot) const;
  // The part of an output that a block makes, if any.
  std::optional<Box> output_part(int block, size_t output) const;

  // Throws Unavailable.
  const Tensor& at(int slot);
  // An argument of the node at `slot`.
  const Tensor& arg(int slot, size_t index) { return at(body().node(slot).args[index]); }
  // The same for an element primitive, broadcast to the node's shape.
  Tensor aligned_arg(int slot, size_t index) {
    return arg(slot, index).broadcast_to(body().type(slot).shape);
  }
  // Whether the test holds for the slot's part in every block.
  bool throughout(int slot, bool (*test)(const Tensor&));

  // Gives a whole operand that is known already, in place of the replay's.
  void provide(int input, Tensor tensor) { provided_[input] = std::move(tensor); }

 private:
  Tensor operand(int input);
  Tensor flag(int slot);

  Replay& replay_;
  int op_;
  const Body* whole_;
  std::shared_ptr<const Blocks> blocks_;
  std::map<int, Tensor> provided_;
  std::map<std::pair<int, bool (*)(const Tensor&)>, bool> tested_;

  int block_ = kNone;
  std::optional<BodyCut> cut_;
  std::optional<Body> block_body_;
  std::vector<Tensor> values_;
};

// The place's part of the whole tensor.
Box part_at(Replay& replay, const Place& place);
// Where an element of the place lies in the whole tensor.
int64_t whole_position(Replay& replay, const Place& place, int64_t position);

}  // namespace nanhunt
