// The few rows of the batch that make a spike.
#pragma once

#include "spike/batch.h"
#include "spike/spike_step.h"

namespace nanhunt {

struct Outliers {
  Batch batch;
  std::vector<int64_t> rows{};
  // Their part of the loss, or of the gradient's squared norm; empty if they act through other
  // rows.
  std::optional<double> share{};
  // The spike's measure with ordinary rows of the batch in their place.
  Measured without{};

  // The input in which they stand out by size, if there is one.
  const Input* input = nullptr;
  double extreme = 0;  // Its largest element in size.
  double typical_size = 0;
};

// Empty unless a few rows stand apart, and the step is ordinary without them. Throws Unavailable.
std::optional<Outliers> find_outliers(SpikeStep& step);

}  // namespace nanhunt
