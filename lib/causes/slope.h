// The true gradient behind a hand-written one, by finite differences on a float64 replay.
#pragma once

#include "causes/context.h"

namespace nanhunt {

struct Slope {
  std::vector<double> at;      // Elements of the function's input.
  std::vector<double> values;  // The slope of the loss by each.
  bool whole = false;          // They are the whole input, rather than the bad elements.
  bool finite = true;
};

// Empty if the function's input or the loss cannot be found or recomputed. Throws Omitted.
std::optional<Slope> true_slope(RuleContext& context);

// Adds the slope to the notes and the details.
void state_slope(const Slope& slope, Explanation& explanation);

}  // namespace nanhunt
