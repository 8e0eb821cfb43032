// A trace may omit large tensors, or keep only an excerpt. This says how much of each value can
// still be read or computed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace nanhunt {

struct Trace;

// The positions of a buffer whose contents are known.
struct Extent {
  int64_t begin = 0;
  int64_t end = INT64_MAX;

  static Extent none() { return {0, 0}; }
  bool is_empty() const { return end <= begin; }
  bool is_whole() const { return begin == 0 && end == INT64_MAX; }
  bool contains(int64_t position) const { return position >= begin && position < end; }
  Extent operator&(const Extent& other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// The lists are empty for a trace that has all its tensors.
struct Extents {
  std::vector<Extent> of_values;
  std::vector<Extent> of_ops;  // The positions at which running the op gives its true results.
  // By value: whether it is computed from an omitted tensor, however indirectly.
  std::vector<bool> follows_omission;
};

// For validate().
Extents find_extents(const Trace& trace);

// The operands that one result of an op is computed from, by their position. An optimizer's op may
// update all parameters at once, each from operands of its own.
std::vector<int> operands_of_result(const Trace& trace, int value);
// The positions of a result that can be computed from the known parts of those operands.
Extent computable_extent(const Trace& trace, int value);
// Whether each element of the op's results comes from the same position of its operands.
bool works_by_element(const Trace& trace, int op);

}  // namespace nanhunt
