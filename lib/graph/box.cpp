#include "graph/box.h"

#include <algorithm>
#include <numeric>

namespace nanhunt {
namespace {

// A tensor's axes, joined wherever a view runs off the end of one and on into the next row. A view
// of elements 3 to 5 of a [4, 4] tensor has one joined axis of length 16, with the range 3 to 5.
struct JoinedAxes {
  Shape first_axes;  // Of the tensor.
  Shape lengths;
  Shape low{};
  Shape high{};

  JoinedAxes(const Layout& read, const Shape& shape) : first_axes(shape.size()), lengths(shape) {
    std::iota(first_axes.begin(), first_axes.end(), 0);
    for (int64_t axis = overrun_axis(read); axis > 0; axis = overrun_axis(read)) {
      lengths[axis - 1] *= lengths[axis];
      lengths.erase(lengths.begin() + axis);
      first_axes.erase(first_axes.begin() + axis);
    }
  }

  Shape step(int64_t stride) const {
    Shape digits = unravel(std::abs(stride), lengths);
    for (int64_t& digit : digits) {
      digit = stride < 0 ? -digit : digit;
    }
    return digits;
  }

  // Sets `low` and `high`, and gives the last axis whose range runs off its end; 0 if there is
  // none.
  int64_t overrun_axis(const Layout& read) {
    low = high = unravel(read.offset, lengths);
    for (size_t own = 0; own < read.shape.size(); ++own) {
      const Shape digits = step(read.strides[own]);
      for (size_t axis = 0; axis < lengths.size(); ++axis) {
        (digits[axis] < 0 ? low : high)[axis] += digits[axis] * (read.shape[own] - 1);
      }
    }
    int64_t axis = std::ssize(lengths) - 1;
    while (axis > 0 && low[axis] >= 0 && high[axis] < lengths[axis]) {
      --axis;
    }
    return axis;
  }
};

}  // namespace

Box Box::element(const Shape& of, int64_t position) {
  return element_count(of) == 0 ? whole(of) : Box{unravel(position, of), Shape(of.size(), 1)};
}

bool Box::holds(const Shape& coordinates) const {
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (coordinates[axis] < first[axis] || coordinates[axis] >= first[axis] + shape[axis]) {
      return false;
    }
  }
  return true;
}

Box Box::before_broadcast(const Shape& of) const {
  Box box = whole(of);
  const size_t skipped = shape.size() - of.size();
  for (size_t axis = 0; axis < of.size(); ++axis) {
    if (of[axis] != 1) {
      box.set(axis, first[skipped + axis], shape[skipped + axis]);
    }
  }
  return box;
}

void include(std::optional<Box>& box, const Box& more) {
  Box both = box.value_or(more);
  for (size_t axis = 0; axis < more.shape.size(); ++axis) {
    const int64_t begin = std::min(both.first[axis], more.first[axis]);
    const int64_t end =
        std::max(both.first[axis] + both.shape[axis], more.first[axis] + more.shape[axis]);
    both.set(axis, begin, end - begin);
  }
  box = both;
}

Layout part_of(const Layout& layout, const Box& box) {
  Layout part{box.shape, layout.strides, layout.offset};
  for (size_t axis = 0; axis < box.shape.size(); ++axis) {
    part.offset += box.first[axis] * layout.strides[axis];
  }
  return part;
}

Layout without_repeats(Layout layout) {
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    if (layout.strides[axis] == 0) {
      layout.shape[axis] = std::min<int64_t>(layout.shape[axis], 1);
    }
  }
  return layout;
}

Box box_read_by(const Layout& read, const Shape& shape) {
  if (read.size() == 0) {
    return Box::element(shape, 0);
  }
  const JoinedAxes joined(read, shape);
  Box box = Box::whole(shape);
  for (size_t axis = 0; axis < joined.lengths.size(); ++axis) {
    const int64_t outer = joined.first_axes[axis];
    const int64_t row = joined.lengths[axis] / shape[outer];
    const int64_t first = joined.low[axis] / row;
    box.set(outer, first, joined.high[axis] / row - first + 1);
  }
  return box;
}

Layout read_within(const Layout& read, const Shape& shape, const Box& box) {
  Layout moved = Layout::row_major(read.shape);
  if (read.size() == 0) {
    return moved;
  }
  const JoinedAxes joined(read, shape);
  const Shape strides = row_major_strides(box.shape);
  const auto distance = [&](const Shape& digits) {
    int64_t sum = 0;
    for (size_t axis = 0; axis < digits.size(); ++axis) {
      const int64_t outer = joined.first_axes[axis];
      sum += digits[axis] * (strides[outer] / (joined.lengths[axis] / shape[outer]));
    }
    return sum;
  };
  moved.offset = distance(joined.step(read.offset)) -
                 std::inner_product(strides.begin(), strides.end(), box.first.begin(), int64_t{0});
  for (size_t axis = 0; axis < read.shape.size(); ++axis) {
    if (read.shape[axis] > 1) {
      moved.strides[axis] = distance(joined.step(read.strides[axis]));
    }
  }
  return moved;
}

}  // namespace nanhunt
