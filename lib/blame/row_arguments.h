// Which argument gives an element its row of the batch.
#pragma once

#include "blame/structure.h"

namespace nanhunt {

// Nearly every element depends on every row in some way, through a batch statistic or the mean
// loss. So at each node only one argument gives the row. Of those that come from the batch, it is
// the one with the most elements, then a forward value rather than a gradient, then the earliest.
// In x - mean(x), that is x.
class RowArguments {
 public:
  RowArguments(const Replay& replay, const std::vector<bool>& from_batch)
      : replay_(replay), from_batch_(from_batch), flow_(replay.trace()) {}

  // Chooses the op that the other functions answer for.
  void enter(int op);
  bool is_from_batch(int slot) const { return priorities_[slot].width >= 0; }
  bool follows(const Node& node, size_t arg) const;
  // For an op without a body; kNone if no operand comes from the batch.
  int followed_operand() const;

 private:
  struct Priority {
    int64_t width = -1;  // Distinct elements; -1 if nothing in it comes from the batch.
    bool is_forward = false;
    int earliness = 0;

    bool operator<(const Priority& other) const {
      return std::tie(width, is_forward, earliness) <
             std::tie(other.width, other.is_forward, other.earliness);
    }
  };

  Priority priority_of(const View& view) const;
  size_t best_argument(const Node& node) const;

  const Replay& replay_;
  const std::vector<bool>& from_batch_;
  GradientFlow flow_;
  std::vector<Priority> priorities_;
};

// Carries marks across an op without a body, assuming that it keeps the leading axes which the two
// shapes share.
Mask by_leading_axes(const Mask& marks, const Shape& from, const Shape& to);

}  // namespace nanhunt
