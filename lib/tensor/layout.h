// Shapes, and where a strided view's elements lie in a flat buffer.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tensor/dtype.h"

namespace nanhunt {

using Shape = std::vector<int64_t>;

inline constexpr size_t kMaxRank = 32;
inline constexpr int64_t kMaxElements = int64_t{1} << 40;

inline int64_t divide_up(int64_t total, int64_t part) {
  return (total + part - 1) / part;
}

int64_t element_count(const Shape& shape);
// Throws unless the shape is within the limits, so that arithmetic on it cannot overflow.
void validate_shape(const Shape& shape);
Shape row_major_strides(const Shape& shape);
Shape broadcast_shapes(const Shape& a, const Shape& b);
// The coordinates of the element at a row-major position.
Shape unravel(int64_t position, const Shape& shape);
std::string to_string(const Shape& shape);

struct TensorType {
  DType dtype = DType::Float32;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

// As in "float32[8, 64]".
std::string to_string(const TensorType& type);

// Strides and offset count elements. Strides may be zero or negative.
struct Layout {
  Shape shape;
  Shape strides;
  int64_t offset = 0;

  static Layout row_major(const Shape& shape) { return {shape, row_major_strides(shape), 0}; }

  int64_t size() const { return element_count(shape); }
  bool is_row_major() const;
  // Whether the elements fill [offset, offset + size) exactly, in any order of axes.
  bool is_dense() const;
  // Whether the layout is valid and all its elements lie in a buffer of that size.
  bool fits(int64_t buffer_size) const;
  // The buffer position of the element at a row-major position.
  int64_t locate(int64_t position) const;

  // The same elements in the same order, with as few axes as possible.
  Layout coalesced() const;
  Layout broadcast_to(const Shape& target) const;
  // A view of a view. The offset and strides of `view` count this layout's elements in row-major
  // order; the result has the same elements, counted in the buffer. Empty if no strides can do
  // that.
  //
  // For the transposed layout {shape [3, 2], strides [1, 3]}, its first column is the view {[3],
  // [2]}, which composes to {[3], [1]}. Flattening it, {[6], [1]}, needs a copy.
  std::optional<Layout> compose(const Layout& view) const;

  bool operator==(const Layout&) const = default;
};

// Axis i of the result is axis order[i] of the layout.
Layout permuted(const Layout& layout, const Shape& order);
// The axes from the largest stride to the smallest.
Shape memory_order(const Layout& layout);
// 0, 1, ... with `axis` moved to the end.
Shape axis_last_order(size_t rank, int64_t axis);
// `length` elements of one axis, from `start` on.
Layout sliced(Layout layout, size_t axis, int64_t start, int64_t length);
// Whether two elements may lie at the same buffer position. It may say yes where none do.
bool may_overlap(const Layout& layout);

// Calls visit(buffer position) for each element, in row-major order.
template <typename Visit>
void for_each_position(const Layout& layout, Visit&& visit) {
  if (layout.size() == 0) {
    return;
  }
  const Layout flat = layout.coalesced();
  if (flat.shape.empty()) {
    visit(flat.offset);
    return;
  }
  const size_t last = flat.shape.size() - 1;
  const int64_t length = flat.shape[last];
  const int64_t step = flat.strides[last];
  Shape index(last, 0);
  int64_t start = flat.offset;
  for (int64_t rows = flat.size() / length; rows > 0; --rows) {
    for (int64_t i = 0; i < length; ++i) {
      visit(start + i * step);
    }
    for (size_t axis = last; axis-- > 0;) {
      start += flat.strides[axis];
      if (++index[axis] < flat.shape[axis]) {
        break;
      }
      start -= flat.strides[axis] * flat.shape[axis];
      index[axis] = 0;
    }
  }
}

}  // namespace nanhunt
