#include "reduce/relocation.h"

#include <algorithm>

#include "tensor/error.h"

namespace nanhunt {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 20;

int64_t coordinate(const Layout& dense, size_t axis, int64_t position) {
  return dense.shape[axis] == 1 ? 0 : position / dense.strides[axis] % dense.shape[axis];
}

std::optional<Layout> within_box(const Layout& read, const Layout& dense, const Box& box) {
  return relocated(read, [&](int64_t position) {
    int64_t moved = 0;
    for (size_t axis = 0; axis < box.shape.size(); ++axis) {
      moved = moved * box.shape[axis] + coordinate(dense, axis, position) - box.first[axis];
    }
    return moved;
  });
}

}  // namespace

bool is_large(const Layout& read) {
  return without_repeats(read).size() > kMostElements;
}

Box box_around(const Layout& read, const Layout& dense) {
  if (read.size() == 0) {
    return Box::element(dense.shape, 0);
  }
  if (is_large(read) || dense.offset != 0) {
    return Box::whole(dense.shape);
  }
  Box box = Box::whole(dense.shape);
  for (size_t axis = 0; axis < dense.shape.size(); ++axis) {
    int64_t low = dense.shape[axis];
    int64_t high = 0;
    for_each_position(without_repeats(read), [&](int64_t position) {
      low = std::min(low, coordinate(dense, axis, position));
      high = std::max(high, coordinate(dense, axis, position));
    });
    box.set(axis, low, high - low + 1);
  }
  return within_box(read, dense, box) ? box : Box::whole(dense.shape);
}

std::optional<Layout> relocated(const Layout& read, const std::function<int64_t(int64_t)>& moved) {
  Layout result = Layout::row_major(read.shape);
  if (read.size() == 0) {
    return result;
  }
  result.offset = moved(read.offset);
  for (size_t axis = 0; axis < read.shape.size(); ++axis) {
    if (read.shape[axis] > 1) {
      result.strides[axis] = moved(read.offset + read.strides[axis]) - result.offset;
    }
  }
  const Layout before = without_repeats(read);
  std::vector<int64_t> expected;
  for_each_position(before, [&](int64_t position) { expected.push_back(moved(position)); });
  size_t next = 0;
  bool same = true;
  for_each_position(Layout{before.shape, result.strides, result.offset},
                    [&](int64_t position) { same = expected[next++] == position && same; });
  return same ? std::optional(result) : std::nullopt;
}

Layout relocated(const Layout& read, const Layout& dense, const Box& box) {
  if (box == Box::whole(dense.shape)) {
    return read;
  }
  std::optional<Layout> moved = within_box(read, dense, box);
  if (!moved) {
    fail("a view of the part that is left has no strides");
  }
  return *moved;
}

}  // namespace nanhunt
