// Iterates over a layout a row at a time, so that the compiler can vectorise the inner loop.
#pragma once

#include <algorithm>

#include "tensor/layout.h"
#include "tensor/simd.h"
#include "tensor/thread_pool.h"

namespace nanhunt {

// Consecutive elements of a view.
struct ContiguousRun {
  int64_t first;     // The row-major index of the first.
  int64_t position;  // In the buffer.
  int64_t length;
  int64_t step;
};

// Calls visit(run) for the elements [begin, end) of a coalesced layout, in order.
template <typename Visit>
void for_each_run(const Layout& flat, int64_t begin, int64_t end, const Visit& visit) {
  const int64_t length = flat.shape.empty() ? 1 : flat.shape.back();
  const int64_t step = flat.shape.empty() ? 1 : flat.strides.back();
  const size_t last = flat.shape.size() - 1;
  const int64_t rows = flat.shape.size() < 2 ? 1 : flat.shape[last - 1];
  const int64_t row_stride = flat.shape.size() < 2 ? 0 : flat.strides[last - 1];
  while (begin < end) {
    int64_t skipped = begin % length;
    int64_t start = flat.locate(begin - skipped);
    for (int64_t row = begin / length % rows; row < rows && begin < end; ++row) {
      const int64_t count = std::min(length - skipped, end - begin);
      visit(ContiguousRun{begin, start + skipped * step, count, step});
      begin += count;
      start += row_stride;
      skipped = 0;
    }
  }
}

template <typename T, typename Map>
NANHUNT_SIMD void map_runs(const T* buffer, const Layout& flat, int64_t begin, int64_t end,
                           uint8_t* results, Map map) {
  for_each_run(flat, begin, end, [&](ContiguousRun run) {
    const T* __restrict source = buffer + run.position;
    uint8_t* __restrict target = results + run.first;
    if (run.step == 1) {
      std::transform(source, source + run.length, target, map);
    } else if (run.step == 0) {
      std::fill_n(target, run.length, map(*source));
    } else {
      for (int64_t i = 0; i < run.length; ++i) {
        target[i] = map(source[i * run.step]);
      }
    }
  });
}

// Writes map(element) for each element of the view to `results`, in row-major order.
template <typename T, typename Map>
void map_to_bytes(const T* buffer, const Layout& view, uint8_t* results, Map map) {
  const Layout flat = view.coalesced();
  host_threads().split(view.size(), 1, [&](int64_t begin, int64_t end) {
    map_runs(buffer, flat, begin, end, results, map);
  });
}

}  // namespace nanhunt
