#include "cpu/loop_order.h"

#include <cstdlib>

#include "cpu/strided.h"

namespace nanhunt::cpu {
namespace {

constexpr int64_t kLongestSide = 32;
constexpr int64_t kShortestSide = 8;

// Tiles must divide their axis. Gives 1 if none does.
int64_t tile_side(int64_t length) {
  for (int64_t side = kLongestSide; side >= kShortestSide; --side) {
    if (length % side == 0) {
      return side;
    }
  }
  return 1;
}

}  // namespace

void LoopOrder::tile_if_transposed(const Layout& layout) {
  if (height_ > 1 || layout.size() <= kBlock) {
    return;
  }
  const auto [shape, strides, offset] = permuted(layout, order_);
  const int64_t width = tile_side(shape.back());
  if (std::abs(strides.back()) < kShortestSide || width == 1) {
    return;
  }
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
    if (strides[axis] == 1 && tile_side(shape[axis]) > 1) {
      tiled_axis_ = axis;
      height_ = tile_side(shape[axis]);
      width_ = width;
    }
  }
}

Layout LoopOrder::arrange(const Layout& layout) const {
  Layout arranged = permuted(layout, order_);
  if (height_ > 1) {
    const size_t last = order_.size() - 1;
    for (const auto& [axis, side] : {std::pair(tiled_axis_, height_), std::pair(last, width_)}) {
      const int64_t stride = arranged.strides[axis];
      arranged.shape[axis] /= side;
      arranged.strides[axis] *= side;
      arranged.shape.push_back(side);
      arranged.strides.push_back(stride);
    }
  }
  return arranged;
}

}  // namespace nanhunt::cpu
