// A part of a tensor: one range along each axis.
#pragma once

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
  bool holds(const Shape& coordinates) const;
  // The part of a tensor of shape `of` that broadcasts to this box.
  Box before_broadcast(const Shape& of) const;

  bool operator==(const Box&) const = default;
};

// Grows `box`, which may be empty, until it covers `more`.
void include(std::optional<Box>& box, const Box& more);

// Where the box's elements lie.
Layout part_of(const Layout& layout, const Box& box);
// The same elements, each once: without the repeats of a broadcast.
Layout without_repeats(Layout layout);

// A box of a row-major tensor of this shape that holds all that `read` picks from it.
Box box_read_by(const Layout& read, const Shape& shape);
// The layout `read`, for a copy of the tensor that holds only `box`. The box must cover all that it
// reads.
Layout read_within(const Layout& read, const Shape& shape, const Box& box);

}  // namespace nanhunt
