// Cutting a body down to the parts of its tensors that some of its results need.
#pragma once

#include <functional>
#include <map>

#include "graph/body.h"
#include "graph/box.h"
#include "tensor/tensor.h"

namespace nanhunt {

// Each axis of this length that a node sums or reduces over is cut to the range. That changes
// values.
struct ContractionWindow {
  int64_t length = 0;
  int64_t first = 0;
  int64_t size = 0;
};

struct CutOptions {
  ContractionWindow window{};
  // The value of a slot that holds indexes. With it, a gather needs only the rows that they name.
  std::function<Tensor(int slot)> indexes{};
  // Nodes whose results are at hand, in order. The new body takes them after its other inputs.
  std::vector<int> given{};
};

class BodyCut {
 public:
  // `wanted` lists slots and their parts; they become the outputs. Without a window, their
  // elements keep their values. The body must outlive the cut.
  BodyCut(const Body& body, std::vector<std::pair<int, Box>> wanted, CutOptions options = {});

  // The part of a slot that the new body has. Empty for one that it does not need.
  std::optional<Box> part(int slot) const;
  // Throws Error where the parts do not fit together.
  Body build() const;

  // Whether each node takes all that is left of its arguments, so that no node need be added.
  bool fits_in_place() const;
  // For a cut that fits: a body with the old one's slots and no outputs. A slot that is not needed
  // is empty, and a given one is a constant that stands in for the value.
  Body build_in_place() const;

 private:
  // A node as it will be, with the part of the old result that it makes, which may be more than
  // needed.
  struct CutNode {
    Node node;
    Box made;
    std::vector<std::optional<Box>> args;
    Shape index_shifts;  // What to subtract from a gather's indexes.
  };

  CutNode plan(int slot, const Box& box) const;
  const Shape& arg_shape(const CutNode& planned, size_t arg) const;
  void contract(Box& box, size_t axis, int64_t length) const;
  void plan_axes(CutNode& planned) const;
  void plan_dot(CutNode& planned) const;
  void plan_convolution(CutNode& planned) const;
  void plan_concat(CutNode& planned) const;
  void plan_pad(CutNode& planned) const;
  void plan_indexing(CutNode& planned) const;
  std::optional<std::pair<int64_t, int64_t>> index_range(int slot, const Box& part) const;
  void plan_batch(CutNode& planned, size_t own_axes, const Shape& result) const;
  // The view that a step makes, of what is left of its argument.
  Layout moved_view(const CutNode& planned) const;

  const Body* old_;
  CutOptions options_;
  std::vector<std::pair<int, Box>> wanted_;
  std::vector<std::optional<Box>> needed_;
  std::map<int, CutNode> planned_;
};

// The lengths that a Window could cut in this body.
std::vector<int64_t> contracted_lengths(const Body& body);

}  // namespace nanhunt
