// The order in which a loop visits its elements.
#pragma once

#include "tensor/layout.h"

namespace nanhunt::cpu {

class LoopOrder {
 public:
  // The axes, from the outermost to the innermost.
  explicit LoopOrder(Shape order) : order_(std::move(order)) {}

  // If this order would stride across the layout's rows, as in a transposition, switches to tiles,
  // so that each cache line is used up once it is loaded.
  void tile_if_transposed(const Layout& layout);

  // A layout of the same elements whose row-major order is this order.
  Layout arrange(const Layout& layout) const;

 private:
  Shape order_;
  // With tiles: their second axis, as a position in the order, and their size.
  size_t tiled_axis_ = 0;
  int64_t height_ = 1;
  int64_t width_ = 1;
};

}  // namespace nanhunt::cpu
