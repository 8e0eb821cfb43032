// Which elements of an argument each element of a node's result comes from.
#pragma once

#include "replay/body_values.h"

namespace nanhunt {

// Exact, except that a convolution counts a whole sample and channel group as one source, and a
// matrix or sequence primitive a whole problem.
class Dependence {
 public:
  // With `chosen_only`, a select depends on a side only where it takes that side.
  Dependence(BodyValues& values, int slot, size_t arg, bool chosen_only = true);

  // Each result element gets the marks of its sources.
  Mask forward(const Mask& arg_marks) const;
  // Each argument element gets the marks of the result elements that it feeds.
  Mask backward(Mask result_marks) const;
  // Whether both leave marks as they are.
  bool is_identity() const { return form_ == Form::Same && gate_.empty(); }

 private:
  // A function from the elements of one space to the positions of another.
  struct Map {
    Layout affine;
    std::optional<std::vector<int64_t>> listed{};  // In place of `affine`; -1 leads nowhere.

    bool is_identity(int64_t target_size) const;
    Mask read(const Mask& target) const;
    Mask spread(const Mask& marks, int64_t target_size) const;
  };

  enum class Form : uint8_t {
    Same,    // Element for element.
    Pairs,   // Both maps lead from a list of pairs to the two tensors.
    Groups,  // Both maps lead from the two tensors to groups, within which all depends on all.
    Prefix,  // As Same, but also on everything earlier along an axis.
  };

  void set_pairs(Map to_result, Map to_arg);
  // Groups by the listed axes of the result and of the argument, which correspond.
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
