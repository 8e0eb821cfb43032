// What values a tensor could hold with another batch.
#pragma once

#include "blame/element_walk.h"

namespace nanhunt {

struct Range {
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  bool holds(double value) const { return value >= low && value <= high; }
};

// For each value, by interval arithmetic. Data and state may be anything; constants and buffers
// stay as they are. An exponential or a sigmoid reaches 0 only in a type that soon rounds it to 0.
std::vector<Range> ranges_of(Replay& replay);
// The range of a tensor inside an op, given the result of ranges_of().
Range range_in_op(const Trace& trace, const Place& place, const std::vector<Range>& values);

}  // namespace nanhunt
