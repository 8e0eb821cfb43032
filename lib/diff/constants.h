// The bodies of two traces in float64, with the rounding taken out of their constants too.
#pragma once

#include "diff/pairing.h"

namespace nanhunt {

struct WideBody {
  Body body;
  // A constant of it was rounded to float32, or may come from a value that the program fetched.
  bool has_rounded_constant = false;
};

// The literal that a float32 was written as, as 0.9 for 0.899999976; else the value itself.
double unrounded(double value);

// By side, then by the trace's number for the body.
Both<std::vector<WideBody>> wide_bodies(const Traces& traces);

}  // namespace nanhunt
