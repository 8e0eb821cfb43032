// Which elements of an argument each element of a node's result comes from.
#pragma once

#include "replay/body_values.h"

namespace nanhunt {

// For example, in a running sum [a, a+b, a+b+c] of [a, b, c], forward() turns marks on {b} into
// marks on the last two results, and backward() turns a mark on a+b into marks on {a, b}.
//
// It is exact, except that a convolution counts a whole sample and channel group as one source, and
// a matrix or sequence primitive a whole matrix or sample.
class Dependence {
 public:
  // With `chosen_only`, a select depends on a side only where it takes that side.
  Dependence(BodyValues& values, int slot, size_t arg, bool chosen_only = true);

  // Each result element gets the marks of its sources.
  Mask forward(const Mask& arg_marks) const;
  // Each argument element gets the marks of the result elements that it feeds.
  Mask backward(Mask result_marks) const;
  // Whether forward() and backward() leave marks as they are.
  bool is_identity() const { return form_ == Form::Same && gate_.empty(); }

 private:
  // For each element of one list, its position in another.
  struct Map {
    Layout affine;
    std::optional<std::vector<int64_t>> listed{};  // Replaces `affine`; -1 is no position.

    bool is_identity(int64_t target_size) const;
    Mask read(const Mask& target) const;
    Mask spread(const Mask& marks, int64_t target_size) const;
  };

  enum class Form : uint8_t {
    Same,    // Element for element.
    Pairs,   // The maps lead from each (result, argument) pair to its two positions.
    Groups,  // The maps give each element a group. A result depends on its whole group.
    Prefix,  // As Same, but also on everything earlier along an axis.
  };

  void set_pairs(Map to_result, Map to_arg);
  // Elements are in one group if they agree on these axes, which correspond pairwise.
  void set_groups(const Shape& result, const Shape& result_axes, const Shape& arg,
                  const Shape& arg_axes);
  void set_indexing(BodyValues& values, int slot, size_t arg);
  void set_convolution(const Node& node, size_t arg);
  Mask carry(const Map& from, const Map& to, const Mask& marks, int64_t size) const;
  void run_along_axis(Mask& marks, bool reverse) const;
  void apply_gate(Mask& result_marks) const;

  Shape result_shape_;
  Shape arg_shape_;
  Form form_ = Form::Same;
  Map result_map_;
  Map arg_map_;
  int64_t group_count_ = 0;
  int64_t axis_ = 0;
  // If not empty, only the result elements that have `open_gate_` here read this argument.
  Mask gate_;
  uint8_t open_gate_ = 1;
};

}  // namespace nanhunt
