// Sets of elements. A Mask has one byte of marks for each element, and marks combine by OR. (This
// is not the user's mask of 0 and 1; for that, see is_mask().)
#pragma once

#include "tensor/counts.h"

namespace nanhunt {

// The marks of a view's elements, taken from the marks of its buffer.
Mask read_through(const Layout& view, const Mask& buffer);
// Adds the marks of a view's elements to those of its buffer.
void merge_through(const Layout& view, const Mask& marks, Mask& buffer);
// An empty `into` stands for no marks.
void merge(Mask marks, Mask& into);

bool any(const Mask& mask);
uint8_t union_of(const Mask& mask);
int64_t count_marked(const Mask& mask);
// The position of the first marked element, which must exist.
int64_t first_marked(const Mask& mask);
// A mask of `size` elements, of which one is marked.
Mask only(int64_t position, int64_t size);

// 1 where the element is zero, else 0.
Mask zero_elements(const Tensor& tensor);
bool holds_only_zero_and_one(const Tensor& tensor);

}  // namespace nanhunt
