#include "tensor/layout.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "tensor/error.h"

namespace nanhunt {

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t length : shape) {
    count *= length;
  }
  return count;
}

void validate_shape(const Shape& shape) {
  require(shape.size() <= kMaxRank, "a tensor has ", shape.size(), " axes; the limit is ",
          kMaxRank);
  int64_t count = 1;
  for (const int64_t length : shape) {
    require(length >= 0, "a shape has the negative length ", length);
    const int64_t factor = std::max<int64_t>(length, 1);
    require(factor <= kMaxElements / count, "a tensor has more than 2^40 elements");
    count *= factor;
  }
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

Shape broadcast_shapes(const Shape& a, const Shape& b) {
  Shape longer = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  const size_t lead = longer.size() - shorter.size();
  for (size_t axis = 0; axis < shorter.size(); ++axis) {
    int64_t& length = longer[lead + axis];
    if (length == 1) {
      length = shorter[axis];
    } else if (shorter[axis] != 1 && shorter[axis] != length) {
      fail("the shapes ", to_string(a), " and ", to_string(b), " do not broadcast");
    }
  }
  return longer;
}

Shape unravel(int64_t position, const Shape& shape) {
  Shape index(shape.size());
  for (size_t axis = shape.size(); axis-- > 0;) {
    index[axis] = position % shape[axis];
    position /= shape[axis];
  }
  return index;
}

std::string to_string(const Shape& shape) {
  std::string text = "[";
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += (axis == 0 ? "" : ", ") + std::to_string(shape[axis]);
  }
  return text + "]";
}

std::string to_string(const TensorType& type) {
  return std::string(info(type.dtype).name) + to_string(type.shape);
}

bool Layout::is_row_major() const {
  int64_t expected = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) {
      return size() == 0;
    }
    expected *= shape[axis];
  }
  return true;
}

bool Layout::is_dense() const {
  if (is_row_major()) {
    return true;
  }
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) {
      axes.emplace_back(strides[axis], shape[axis]);
    }
  }
  std::sort(axes.begin(), axes.end());
  int64_t expected = 1;
  for (const auto& [stride, length] : axes) {
    if (stride != expected) {
      return false;
    }
    expected *= length;
  }
  return true;
}

bool Layout::fits(int64_t buffer_size) const {
  if (strides.size() != shape.size() || offset < 0 || offset > kMaxElements) {
    return false;
  }
  const bool empty = size() == 0;
  int64_t lowest = offset;
  int64_t highest = offset;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t steps = std::max<int64_t>(shape[axis] - 1, 0);
    const int64_t limit = kMaxElements / std::max<int64_t>(steps, 1);
    if (strides[axis] > limit || strides[axis] < -limit) {
      return false;
    }
    (strides[axis] < 0 ? lowest : highest) += steps * strides[axis];
  }
  return empty || (lowest >= 0 && highest < buffer_size);
}

int64_t Layout::locate(int64_t position) const {
  int64_t address = offset;
  for (size_t axis = shape.size(); axis-- > 0;) {
    address += position % shape[axis] * strides[axis];
    position /= shape[axis];
  }
  return address;
}

Layout Layout::coalesced() const {
  Layout flat{{}, {}, offset};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) {
      continue;
    }
    if (!flat.shape.empty() && flat.strides.back() == strides[axis] * shape[axis]) {
      flat.shape.back() *= shape[axis];
      flat.strides.back() = strides[axis];
    } else {
      flat.shape.push_back(shape[axis]);
      flat.strides.push_back(strides[axis]);
    }
  }
  return flat;
}

Layout Layout::broadcast_to(const Shape& target) const {
  Layout wide{target, Shape(target.size(), 0), offset};
  const size_t lead = target.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) {
      wide.strides[lead + axis] = strides[axis];
    }
  }
  return wide;
}

std::optional<Layout> Layout::compose(const Layout& view) const {
  if (view.size() == 0) {
    return Layout::row_major(view.shape);
  }
  // A stride of the view is a constant stride in the buffer unless some coordinate wraps around
  // into the next row. `lowest` and `highest` track the coordinates to detect that.
  const Layout flat = coalesced();
  Shape lowest = unravel(view.offset, flat.shape);
  Shape highest = lowest;
  Layout composed{view.shape, Shape(view.shape.size(), 0), flat.locate(view.offset)};
  for (size_t axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] == 1) {
      continue;
    }
    const int64_t direction = view.strides[axis] < 0 ? -1 : 1;
    const Shape step = unravel(std::abs(view.strides[axis]), flat.shape);
    for (size_t own = 0; own < step.size(); ++own) {
      composed.strides[axis] += direction * step[own] * flat.strides[own];
      (direction < 0 ? lowest : highest)[own] += direction * step[own] * (view.shape[axis] - 1);
    }
  }
  for (size_t own = 0; own < flat.shape.size(); ++own) {
    if (lowest[own] < 0 || highest[own] >= flat.shape[own]) {
      return std::nullopt;
    }
  }
  return composed;
}

Layout permuted(const Layout& layout, const Shape& order) {
  Layout result = layout;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    result.shape[axis] = layout.shape[order[axis]];
    result.strides[axis] = layout.strides[order[axis]];
  }
  return result;
}

Shape memory_order(const Layout& layout) {
  Shape order(layout.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](int64_t axis) { return std::pair(-std::abs(layout.strides[axis]), axis); });
  return order;
}

Shape axis_last_order(size_t rank, int64_t axis) {
  Shape order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + axis, order.begin() + axis + 1, order.end());
  return order;
}

Layout sliced(Layout layout, size_t axis, int64_t start, int64_t length) {
  layout.offset += start * layout.strides[axis];
  layout.shape[axis] = length;
  return layout;
}

bool may_overlap(const Layout& layout) {
  const Layout sorted = permuted(layout, memory_order(layout));
  int64_t reach = 0;
  for (size_t axis = sorted.shape.size(); axis-- > 0;) {
    const int64_t stride = std::abs(sorted.strides[axis]);
    if (sorted.shape[axis] > 1 && stride <= reach) {
      return true;
    }
    reach += stride * (sorted.shape[axis] - 1);
  }
  return false;
}

}  // namespace nanhunt
