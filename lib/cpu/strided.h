// Moves ranges of a strided tensor's elements, in row-major order, to and from packed blocks.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>

#include "tensor/layout.h"

namespace nanhunt::cpu {

// The most elements that a kernel handles at once. A few such blocks fit the first-level cache.
inline constexpr int64_t kBlock = 1024;

// memcpy, without the cost of a call for the short runs of windows and small images.
template <typename T>
void copy_run(T* __restrict to, const T* __restrict from, int64_t count) {
  const auto copy_in_chunks = [&](auto chunk_bytes) {
    constexpr int64_t kChunk = chunk_bytes / sizeof(T);
    for (int64_t done = 0; done + kChunk < count; done += kChunk) {
      std::memcpy(to + done, from + done, chunk_bytes);
      asm("");  // Or the compiler turns the loop back into a call.
    }
    std::memcpy(to + count - kChunk, from + count - kChunk, chunk_bytes);
  };
  const int64_t bytes = count * sizeof(T);
  if (bytes > 1024) {
    std::memcpy(to, from, bytes);
  } else if (bytes >= 64) {
    copy_in_chunks(std::integral_constant<size_t, 64>{});
  } else if (bytes >= 16) {
    copy_in_chunks(std::integral_constant<size_t, 16>{});
  } else {
    copy_in_chunks(std::integral_constant<size_t, sizeof(T)>{});
  }
}

class Strided {
 public:
  Strided(const Layout& layout, DType dtype);

  int64_t element_bytes() const { return element_bytes_; }
  // The stride within a run.
  int64_t step() const { return flat_.strides.back(); }
  // Whether all elements are one and the same.
  bool is_uniform() const { return flat_.shape.size() == 1 && step() == 0; }

  // The address of the range if it is packed already, or null. `buffer` is position 0.
  std::byte* in_place(std::byte* buffer, int64_t start, int64_t count) const {
    if (step() != 1) {
      return nullptr;
    }
    if (flat_.shape.size() == 1) {
      return buffer + (flat_.offset + start) * element_bytes_;
    }
    const bool in_one_run = start % flat_.shape.back() + count <= flat_.shape.back();
    return in_one_run ? buffer + flat_.locate(start) * element_bytes_ : nullptr;
  }

  void read(const std::byte* buffer, int64_t start, int64_t count, std::byte* block) const;
  void write(std::byte* buffer, int64_t start, int64_t count, const std::byte* block) const;

  // The range in place, or else read into the block.
  std::byte* fetch(std::byte* buffer, int64_t start, int64_t count, std::byte* block) const {
    if (std::byte* packed = in_place(buffer, start, count)) {
      return packed;
    }
    read(buffer, start, count, block);
    return block;
  }

  // Calls visit(buffer position, length) for each stretch of the range along the last axis.
  template <typename Visit>
  void for_each_run(int64_t start, int64_t count, Visit&& visit) const {
    const size_t last = flat_.shape.size() - 1;
    const int64_t length = flat_.shape[last];
    std::array<int64_t, kMostAxes> index;
    int64_t row = flat_.offset;
    int64_t skipped = start % length;
    int64_t rest = start / length;
    for (size_t axis = last; axis-- > 0;) {
      index[axis] = rest % flat_.shape[axis];
      rest /= flat_.shape[axis];
      row += index[axis] * flat_.strides[axis];
    }
    while (count > 0) {
      const int64_t run = std::min(count, length - skipped);
      visit(row + skipped * step(), run);
      count -= run;
      skipped = 0;
      for (size_t axis = last; axis-- > 0;) {
        row += flat_.strides[axis];
        if (++index[axis] < flat_.shape[axis]) {
          break;
        }
        row -= flat_.strides[axis] * flat_.shape[axis];
        index[axis] = 0;
      }
    }
  }

 private:
  // Coalesced axes hold at least two elements each, so no layout has this many.
  static constexpr size_t kMostAxes = 64;

  Layout flat_;  // Coalesced, with at least one axis.
  int64_t element_bytes_;
};

// A layout without gaps whose axes lie in memory in that order.
Layout dense_layout(const Shape& shape, const Shape& order);
// The axes [begin, end) alone, with no offset.
Layout axes_of(const Layout& layout, size_t begin, size_t end);

// Calls visit(std::type_identity<T>{}) with a plain type of that many bytes.
template <typename Visit>
decltype(auto) visit_width(int64_t bytes, Visit&& visit) {
  switch (bytes) {
    case 1:
      return visit(std::type_identity<uint8_t>{});
    case 2:
      return visit(std::type_identity<uint16_t>{});
    case 4:
      return visit(std::type_identity<uint32_t>{});
    case 8:
      return visit(std::type_identity<uint64_t>{});
    default:
      return visit(std::type_identity<std::array<uint64_t, 2>>{});
  }
}

}  // namespace nanhunt::cpu
