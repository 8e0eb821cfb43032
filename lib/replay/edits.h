// The edits that proofs and repairs choose from. Each adds to a WhatIf, so that they combine.
#pragma once

#include <functional>

#include "replay/node_builder.h"
#include "replay/replay.h"

namespace nanhunt {

// Every run of the op's call in the source.
std::vector<int> runs_of_call(const Trace& trace, int op);
// The gradient ops of these ops, of every order.
std::vector<int> gradient_ops_of(const Trace& trace, const std::vector<int>& ops);

// How Editor::scrub() replaces the bad elements of an op's results, as `nan_to_num` would.
struct Scrub {
  double harmless = 0;
  Badness classes = kBad;
  // Finite magnitudes above this are replaced too, since they would overflow a few ops later.
  double limit = INFINITY;
  // Leaves the results alone if an operand holds NaN, which then comes from another fault.
  bool only_if_born_here = false;
};

// An edit gives false where it cannot be expressed; the WhatIf is then of no use.
class Editor {
 public:
  Editor(const Trace& trace, WhatIf& what_if) : trace_(trace), what_if_(what_if) {}

  // Changes an operand of `ops`, there and wherever their gradient ops read it. Where the change
  // `flattens`, as a clamp does, the elements that it moves get no gradient.
  bool change_operand(const std::vector<int>& ops, int operand, const SlotChange& change,
                      bool flattens);
  // As `where(discarded, safe, value)` for `ops` and their gradient ops. `discarded` has an entry
  // for each position of the value's buffer.
  bool guard(const std::vector<int>& ops, int value, const Mask& discarded, double safe);
  // Changes an argument of the chosen nodes. Gradient ops follow only if they read the op's result.
  bool change_inside(const std::vector<int>& ops, const NodeTest& chosen, size_t arg,
                     const SlotChange& change);
  // Makes the op read this data in place of an operand.
  bool replace_operand(int op, int operand, const Tensor& data);
  // Changes the results of the chosen nodes.
  bool change_nodes(const std::vector<int>& ops, const NodeTest& chosen, const SlotChange& change);
  // Gives an op with one result another. `result` gets the old one, and the first of the slots
  // that hold the views.
  bool recompute(int op, const std::vector<View>& views,
                 const std::function<int(NodeBuilder&, int old, int first_view)>& result);
  // Adds a whole buffer to a value, for the ops from `first_op` on.
  bool add_to_value(int value, int first_op, const Tensor& amounts);
  bool widen(const std::vector<int>& ops, DType dtype);
  bool scrub(int op, const Scrub& how);
  // Makes the op's bad indexes read the nearest valid element, and its checks pass.
  bool tolerate(int op);
  // Recomputes the op unchanged, so that no pin applies to it or to what follows from it.
  bool touch(int op);

  // A private copy of a leaf's buffer, to be written.
  const Tensor& leaf(Replay& base, int value);
  // In a view of a leaf, overwrites each row of `to` with the one at its place in `from`.
  void copy_rows(Replay& base, int value, const Layout& view, int64_t axis, const Shape& from,
                 const Shape& to);

 private:
  // Called with the new body after each slot is copied, with its new and its old number.
  using Rewrite = std::function<int(NodeBuilder& nodes, int slot, int old_slot)>;
  struct Rewriter {
    std::vector<ExtraOperand> extras{};
    Rewrite after{};
    std::function<void(NodeBuilder& nodes, Node& node)> before{};
    SlotChange output{};
  };

  const Body* body(int op) const;
  bool rewrite(int op, const Rewriter& rewriter);
  // Changes the op's reads of a value, given the same view of `companion`, a buffer of its size.
  bool change_reads(int op, int value, const Tensor& companion,
                    const std::function<int(NodeBuilder&, int slot, int other)>& change);
  bool stop_gradient(int gradient_op, const View& operand, const SlotChange& change);

  const Trace& trace_;
  WhatIf& what_if_;
};

}  // namespace nanhunt
