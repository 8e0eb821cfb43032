// Cutting a body down to what is needed for some parts of its results.
//
// The wanted boxes are pushed back through the nodes, last to first. For y = exp(dot(a, b)) with a
// [8, 4] and b [4, 6], rows 2 to 3 of y need rows 2 to 3 of the dot, and so those rows of a and all
// of b. The new body takes a [2, 4] and b [4, 6], and gives [2, 6].
#pragma once

#include <functional>
#include <map>

#include "graph/body.h"
#include "graph/box.h"
#include "tensor/tensor.h"

namespace nanhunt {

// Shortens sums: every summed or reduced axis of size `length` keeps only `size` terms, from
// `first` on. Unlike the other cuts, this changes the results.
struct ContractionWindow {
  int64_t length = 0;
  int64_t first = 0;
  int64_t size = 0;
};

struct CutOptions {
  ContractionWindow window{};
  // Gives the value of an index tensor. If it is set, a gather needs only the rows that are
  // indexed.
  std::function<Tensor(int slot)> indexes{};
  // Slots whose values are known already, in ascending order. They become the new body's last
  // inputs.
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

  // Whether each node reads exactly the kept part of its arguments, so that no view must be added.
  bool fits_in_place() const;
  // Needs fits_in_place(). Builds a body with the same slot numbers as the old one, and no outputs.
  // Slots that are not needed are empty, and `given` slots are placeholder constants.
  Body build_in_place() const;

 private:
  // A node after the cut. `made` is the part of its old result that it computes, which may be more
  // than is needed, and `args` are the parts that it reads.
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
  // The layout of a view node within the kept part of its argument.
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
