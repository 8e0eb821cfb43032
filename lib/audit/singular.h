// The points at which a primitive's value or slope is not finite.
#pragma once

#include "audit/ranges.h"
#include "replay/body_values.h"

namespace nanhunt {

bool is_exponential(const Node& node);
// Whether the node has such a point, or overflows as soon as an exponential does.
bool can_be_singular(const Node& node);
// The argument whose value makes it singular: a divisor, or else the first.
size_t critical_arg(const Node& node);
// Whether a value of that argument within the range can be such a point.
bool reaches_singular_point(const Node& node, Range range);

// The number of elements of the node at which the value is finite and the slope is not.
int64_t count_infinite_slopes(BodyValues& values, int slot);

}  // namespace nanhunt
