// Cutting a body down to the parts of its tensors that some of its results need.
#pragma once

#include "reduce/box.h"
#include "replay/body_values.h"

namespace nanhunt {

// Each axis of this length that a node sums or reduces over is cut to the range. That changes
// values.
struct Window {
  int64_t length = 0;
  int64_t first = 0;
  int64_t size = 0;
};

class BodyCut {
 public:
  // `wanted` lists slots and their parts; they become the outputs. Without a window, their
  // elements keep their values.
  BodyCut(Replay& replay, int op, std::vector<std::pair<int, Box>> wanted, const Window& window);

  // Empty for an input that is not needed, and that the new body does not have.
  const std::optional<Box>& part_of_input(int slot) const { return needed_[slot]; }
  // Throws Error where the parts do not fit together.
  Body build() const;

 private:
  // A node as it will be, with the part of the old result that it makes, which may be more than
  // needed.
  struct Step {
    Node node;
    Box made;
    std::vector<std::optional<Box>> args;
    Shape index_shifts;  // What to subtract from a gather's indexes.
  };

  Step plan(BodyValues& values, int slot, const Box& box) const;
  const Shape& arg_shape(const Step& step, size_t arg) const;
  void contract(Box& box, size_t axis, int64_t length) const;
  void plan_axes(Step& step) const;
  void plan_dot(Step& step) const;
  void plan_convolution(Step& step) const;
  void plan_concat(Step& step) const;
  void plan_indexing(BodyValues& values, Step& step) const;
  void plan_batch(Step& step, size_t own_axes, const Shape& result) const;

  const Body* old_;
  Window window_;
  std::vector<std::pair<int, Box>> wanted_;
  std::vector<std::optional<Box>> needed_;
  std::map<int, Step> steps_;
};

// The lengths that a Window could cut in this body.
std::vector<int64_t> contracted_lengths(const Body& body);

}  // namespace nanhunt
