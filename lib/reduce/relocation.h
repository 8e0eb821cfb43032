// Where the elements of a view lie once its buffer has been cut down.
#pragma once

#include <functional>

#include "graph/box.h"

namespace nanhunt {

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
