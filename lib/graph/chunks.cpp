#include "graph/chunks.h"

#include <algorithm>

namespace nanhunt {

std::vector<Box> chunks_of(const Shape& shape) {
  constexpr int64_t kChunkElements = int64_t{1} << 16;
  if (element_count(shape) <= kChunkElements) {
    return {Box::whole(shape)};
  }
  // A chunk has length 1 on the axes before `axis`, and spans the axes after it.
  size_t axis = shape.size() - 1;
  int64_t row = 1;
  for (; row * shape[axis] <= kChunkElements; --axis) {
    row *= shape[axis];
  }
  const int64_t extent = kChunkElements / row;
  std::vector<Box> chunks;
  for (int64_t start = 0; start < element_count(shape);) {
    Box chunk{unravel(start, shape), shape};
    std::fill_n(chunk.shape.begin(), axis, 1);
    chunk.shape[axis] = std::min(extent, shape[axis] - chunk.first[axis]);
    start += chunk.shape[axis] * row;
    chunks.push_back(std::move(chunk));
  }
  return chunks;
}

}  // namespace nanhunt
