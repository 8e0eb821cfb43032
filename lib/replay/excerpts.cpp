// How the executor stands in for the part of a tensor that the trace omits.
#include <algorithm>
#include <cstring>

#include "replay/replay.h"

namespace nanhunt {

// The excerpt lies at its own place, and is repeated over the rest, so that what is typical of the
// tensor is that of real values. Only the elements within the trace's extents are true.
Tensor Replay::repeated_excerpt(int tensor) {
  constexpr size_t kMostKept = 6;
  const auto known = std::ranges::find(repeated_excerpts_, tensor, &std::pair<int, Tensor>::first);
  if (known != repeated_excerpts_.end()) {
    return known->second;
  }
  const StoredTensor& stored = trace_.tensors[tensor];
  const int64_t length = stored.tensor.size();
  if (length == 0 || !stored.excerpt) {
    throw Omitted();
  }
  const int64_t size = stored.excerpt->of;
  charge(size);
  const int64_t unit = info(stored.tensor.dtype).bytes;
  Tensor whole = Tensor::zeros(stored.tensor.dtype, {size});
  for (int64_t start = stored.excerpt->first % length - length; start < size; start += length) {
    const int64_t from = std::max<int64_t>(start, 0);
    std::memcpy(whole.memory.get() + from * unit,
                stored.tensor.memory.get() + (stored.tensor.layout.offset + from - start) * unit,
                (std::min(start + length, size) - from) * unit);
  }
  if (repeated_excerpts_.size() == kMostKept) {
    repeated_excerpts_.pop_front();
  }
  repeated_excerpts_.emplace_back(tensor, whole);
  return whole;
}

}  // namespace nanhunt
