// Combining two masks element by element, on all threads.
#pragma once

#include "tensor/counts.h"
#include "tensor/simd.h"
#include "tensor/thread_pool.h"

namespace nanhunt {

template <typename Combine>
NANHUNT_SIMD void combine_marks(uint8_t* __restrict marks, const uint8_t* __restrict other,
                                int64_t count, Combine combine) {
  for (int64_t i = 0; i < count; ++i) {
    marks[i] = combine(marks[i], other[i]);
  }
}

// Gives combine(mark, other mark) for each element.
template <typename Combine>
Mask combined(Mask marks, const Mask& other, Combine combine) {
  host_threads().split(std::ssize(marks), 1, [&](int64_t begin, int64_t end) {
    combine_marks(marks.data() + begin, other.data() + begin, end - begin, combine);
  });
  return marks;
}

}  // namespace nanhunt
