#include "blame/indexing.h"

#include <algorithm>

#include "blame/masks.h"

namespace nanhunt {
namespace {

// Exact for every index that is near a valid one.
double wrapped(const Node& node, double index, int64_t length) {
  return node.wrap && index < 0 ? index + static_cast<double>(length) : index;
}

bool in_range(double index, int64_t length) {
  return index >= 0 && index < static_cast<double>(length);
}

}  // namespace

IndexedPositions indexed_positions(BodyValues& values, int slot) {
  const Body& body = values.body();
  const Node& node = body.node(slot);
  const Shape& source = body.type(node.args[0]).shape;
  const Shape strides = row_major_strides(source);
  const size_t index_count = node.args.size() - node.first_index();

  Shape shape;
  for (size_t arg = node.first_index(); arg < node.args.size(); ++arg) {
    shape = broadcast_shapes(shape, body.type(node.args[arg]).shape);
  }
  std::vector<int64_t> starts(element_count(shape), 0);
  for (size_t axis = 0; axis < index_count; ++axis) {
    const std::vector<double> indexes =
        values.arg(slot, node.first_index() + axis).broadcast_to(shape).values();
    for (size_t i = 0; i < starts.size(); ++i) {
      double index = wrapped(node, indexes[i], source[axis]);
      if (node.out_of_range == OutOfRange::Clamp) {
        index = std::clamp<double>(index, 0, static_cast<double>(source[axis] - 1));
      }
      const bool valid = starts[i] >= 0 && in_range(index, source[axis]);
      starts[i] = valid ? starts[i] + static_cast<int64_t>(index) * strides[axis] : -1;
    }
  }

  const int64_t run = strides[index_count - 1];
  IndexedPositions indexed{shape, {}};
  indexed.shape.insert(indexed.shape.end(), source.begin() + index_count, source.end());
  indexed.positions.reserve(starts.size() * run);
  for (const int64_t start : starts) {
    for (int64_t i = 0; i < run; ++i) {
      indexed.positions.push_back(start < 0 ? -1 : start + i);
    }
  }
  return indexed;
}

std::optional<BadIndexes> find_bad_indexes(BodyValues& values, int slot) {
  const Node& node = values.body().node(slot);
  const Shape& source = values.body().type(node.args[0]).shape;
  for (size_t arg = node.first_index(); arg < node.args.size(); ++arg) {
    BadIndexes bad{node.args[arg], source[arg - node.first_index()], {}};
    for (const double index : values.arg(slot, arg).values()) {
      bad.elements.push_back(!in_range(wrapped(node, index, bad.axis_length), bad.axis_length));
    }
    if (any(bad.elements)) {
      return bad;
    }
  }
  return std::nullopt;
}

}  // namespace nanhunt
