// Which samples of the batch an element belongs to.
#pragma once

#include <set>

#include "blame/trail.h"
#include "finding/finding.h"

namespace nanhunt {

struct BatchRows {
  Samples samples;
  // Set if all elements come from one element of the batch, such as one token.
  const Input* input = nullptr;
  std::optional<Shape> element;
};

// Empty where the elements touch no row, or each of them mixes all rows. Throws Unavailable.
std::optional<BatchRows> rows_of(Replay& replay, const std::vector<Event>& events);

// The number of rows of a batch input; 0 for a scalar.
int64_t row_count(const Trace& trace, const Input& input);

}  // namespace nanhunt
