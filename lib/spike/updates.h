// How large the updates of each parameter are, and what the loss is with other ones.
#pragma once

#include "spike/moments.h"

namespace nanhunt {

// With g for this step's gradient, and m and v for the moments without their bias. A figure is 0
// where the optimizer has no such moment.
struct Update : Moments {
  double relative_size = 0;  // Of this step's update, against the parameter.
  // The root mean of g² / v after this step, by which update clipping divides.
  double excess = 0;
  // m / sqrt(v) before this step, against what gradients of pure noise give.
  double last_size = 0;
  // Times the first moment, or its quotient, this gives about the update.
  double scale = 0;
};

using Updates = std::vector<const Update*>;

// From samples of the tensors. Throws Unavailable.
std::vector<Update> measure_updates(SpikeStep& step);

// The lowest loss that was found along a line, and where.
struct LineSearch {
  Measured loss;
  double multiple = 0;
};

// Takes back multiples of the last update, which the moments still hold.
LineSearch take_back(SpikeStep& step, const Updates& updates);

// The loss on this step's batch, after some of its update.
class UpdateTrial {
 public:
  // Takes a replay.
  UpdateTrial(SpikeStep& step, Updates updates);

  Measured scaled(double share);
  Measured clipped();
  LineSearch best_share();

 private:
  Measured loss_after(const std::function<double(const Update&)>& share);

  SpikeStep& step_;
  Updates updates_;
  std::map<const Input*, Tensor> next_;
};

}  // namespace nanhunt
