// A part of a tensor: one range along each axis.
#pragma once

#include <functional>

#include "tensor/layout.h"

namespace nanhunt {

struct Box {
  Shape first;
  Shape shape;

  static Box whole(const Shape& of) { return {Shape(of.size(), 0), of}; }
  // The element at a row-major position; the whole of an empty tensor.
  static Box element(const Shape& of, int64_t position);

  void set(size_t axis, int64_t begin, int64_t length) {
    first[axis] = begin;
    shape[axis] = length;
  }
  // The part of a tensor that is broadcast to this part.
  Box before_broadcast(const Shape& of) const;

  bool operator==(const Box&) const = default;
};

// Grows `box`, which may be empty, until it covers `more`.
void include(std::optional<Box>& box, const Box& more);

// Where the box's elements lie.
Layout part_of(const Layout& layout, const Box& box);
// The same elements, each once: without the repeats of a broadcast.
Layout without_repeats(Layout layout);
// Too many elements to go through one by one.
bool is_large(const Layout& read);

// The smallest box of the tensor that is laid out as `dense` which holds all that `read` picks.
Box box_around(const Layout& read, const Layout& dense);

// `read` once its elements have moved. Empty where no strides can express that.
std::optional<Layout> relocated(const Layout& read, const std::function<int64_t(int64_t)>& moved);
// `read` once only this box of `dense` is left, in row-major order. Throws Error if it has no
// strides.
Layout relocated(const Layout& read, const Layout& dense, const Box& box);

}  // namespace nanhunt
