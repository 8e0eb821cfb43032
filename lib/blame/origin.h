// From a wrong value at the birth back to where it first went wrong.
#pragma once

#include "blame/wrong_element.h"
#include "finding/finding.h"

namespace nanhunt {

inline constexpr int kMostOriginSteps = 4096;

struct OriginPath {
  OriginKind kind = OriginKind::Op;
  // From the origin to the element that the walk began with.
  std::vector<WrongElement> elements;
  // For rounding or an integer that wrapped, what the value should have been.
  double exact = 0;

  const WrongElement& origin() const { return elements.front(); }
};

struct OriginSearch {
  std::optional<OriginPath> path;  // Empty where nothing stands out.
  bool met_limit = false;
};

// Follows the element that made `start` wrong, then the one that made that wrong, and so on. For
// sqrt(squares / count) with a count that wrapped around:
//
//   squares / count = -9    should be at least 0, so follow the negative factor
//   float(seen)     = -2e9  a conversion passes it on
//   seen + 256      = -2e9  is not the exact sum: integer-overflow
//
// Throws Unavailable.
OriginSearch find_origin(Elements& elements, const WrongElement& start,
                         int most_steps = kMostOriginSteps);

// The rounding without which `start` would not be wrong, if there is one.
OriginSearch find_rounding(Elements& elements, const WrongElement& start,
                           int most_steps = kMostOriginSteps);

// Whether an element of the kind Outside lies further out than rounding or noise would put it.
bool is_far_outside(Elements& elements, const WrongElement& wrong);

// Whether the element is a difference of which only the rounding errors of its terms are left.
bool has_cancelled(Elements& elements, const Element& element);

// The input that holds this element of a leaf, or null.
const Input* input_holding(const Trace& trace, const Element& element);

}  // namespace nanhunt
