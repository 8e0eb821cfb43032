// Finds a parameter's optimizer states by how they enter its update, and not by their names.
#pragma once

#include "spike/spike_step.h"

namespace nanhunt {

struct Moments {
  const Input* parameter = nullptr;
  int op = kNone;  // The op that makes the parameter's next version.
  // A running mean of gradients or of updates, which the update follows.
  const Input* first = nullptr;
  // A running mean or sum of squares, by whose root the update is divided.
  const Input* second = nullptr;
  // Whether `first` is divided by that root, as in Adam, or holds quotients already.
  bool divides_first = false;
};

// For each parameter that the replay updates.
std::vector<Moments> find_moments(SpikeStep& step);

}  // namespace nanhunt
