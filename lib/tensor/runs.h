// Walks over a layout a row at a time, so that the compiler can vectorise the inner loop.
#pragma once

#include <algorithm>

#include "tensor/layout.h"

namespace nanhunt {

// Calls visit(buffer position, length, step) for each run of elements, in row-major order.
template <typename Visit>
void for_each_run(const Layout& layout, Visit&& visit) {
  if (layout.size() == 0) {
    return;
  }
  Layout rows = layout.coalesced();
  int64_t length = 1;
  int64_t step = 1;
  if (!rows.shape.empty()) {
    length = rows.shape.back();
    step = rows.strides.back();
    rows.shape.pop_back();
    rows.strides.pop_back();
  }
  for_each_position(rows, [&](int64_t start) { visit(start, length, step); });
}

// Writes map(element) for each element of the view to `results`, in row-major order.
template <typename T, typename Map>
void map_to_bytes(const T* buffer, const Layout& view, uint8_t* results, Map map) {
  for_each_run(view, [&](int64_t start, int64_t length, int64_t step) {
    const T* source = buffer + start;
    uint8_t* target = results;
    if (step == 1) {
      std::transform(source, source + length, target, map);
    } else if (step == 0) {
      std::fill_n(target, length, map(*source));
    } else {
      for (int64_t i = 0; i < length; ++i) {
        target[i] = map(source[i * step]);
      }
    }
    results += length;
  });
}

}  // namespace nanhunt
