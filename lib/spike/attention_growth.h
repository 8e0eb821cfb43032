// Whether a step's attention has grown until it saturates.
#pragma once

#include "spike/attention.h"
#include "spike/spike_step.h"

namespace nanhunt {

struct WeightGrowth {
  const Input* weights = nullptr;
  int64_t first_step = 0;
  double first = 0;
  double now = 0;
};

struct GrownAttention {
  Attention attention;
  std::optional<WeightGrowth> growth;  // Empty where the history does not show one.
  // Whether the loss was climbing already, or only the gradient rose, as it does at a near tie
  // between two huge scores.
  bool has_harmed = false;
};

// Throws Unavailable.
std::optional<GrownAttention> find_grown_attention(SpikeStep& step);

}  // namespace nanhunt
