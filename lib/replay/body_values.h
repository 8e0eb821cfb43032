#pragma once

#include "replay/replay.h"

namespace nanhunt {

// The values inside one op, each computed when it is first asked for.
class BodyValues {
 public:
  // The op must have a body.
  BodyValues(Replay& replay, int op);

  int op() const { return op_; }
  const Body& body() const { return body_; }
  Replay& replay() const { return replay_; }

  // Throws Unavailable.
  const Tensor& at(int slot);
  // An argument of the node at `slot`.
  const Tensor& arg(int slot, size_t index) { return at(body_.node(slot).args[index]); }
  // The same for an element primitive, broadcast to the node's shape.
  Tensor aligned_arg(int slot, size_t index) {
    return arg(slot, index).broadcast_to(body_.type(slot).shape);
  }

  // Gives a value that is known already, to save its computation.
  void provide(int slot, Tensor tensor) { values_[slot] = std::move(tensor); }

 private:
  Replay& replay_;
  int op_;
  const Body& body_;
  std::vector<Tensor> values_;
};

}  // namespace nanhunt
