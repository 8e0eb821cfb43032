#include "graph/chunks.h"

#include <algorithm>

namespace nanhunt {

std::vector<Box> chunks_of(const Shape& shape) {
  constexpr int64_t kPieceElements = int64_t{1} << 16;
  if (element_count(shape) <= kPieceElements) {
    return {Box::whole(shape)};
  }
  // A piece has one place on the axes before this one, and all of those after it.
  size_t axis = shape.size() - 1;
  int64_t row = 1;
  for (; row * shape[axis] <= kPieceElements; --axis) {
    row *= shape[axis];
  }
  const int64_t extent = kPieceElements / row;
  std::vector<Box> pieces;
  for (int64_t start = 0; start < element_count(shape);) {
    Box piece{unravel(start, shape), shape};
    std::fill_n(piece.shape.begin(), axis, 1);
    piece.shape[axis] = std::min(extent, shape[axis] - piece.first[axis]);
    start += piece.shape[axis] * row;
    pieces.push_back(std::move(piece));
  }
  return pieces;
}

}  // namespace nanhunt
