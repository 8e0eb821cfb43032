// Where the indexes of a gather or scatter point.
#pragma once

#include "replay/body_values.h"

namespace nanhunt {

// For each element that a gather gives, or that a scatter writes, its row-major position in the
// first argument; -1 where the index is out of range and not clamped.
struct IndexedPositions {
  Shape shape;
  std::vector<int64_t> positions;
};

IndexedPositions indexed_positions(BodyValues& values, int slot);

struct BadIndexes {
  int index_slot = kNone;
  int64_t axis_length = 0;
  Mask elements;  // Of the index tensor.
};

// The first index argument that holds a value out of range.
std::optional<BadIndexes> find_bad_indexes(BodyValues& values, int slot);

inline bool is_indexing(const Node& node) {
  return node.primitive == Primitive::Gather || node.primitive == Primitive::Scatter;
}

}  // namespace nanhunt
