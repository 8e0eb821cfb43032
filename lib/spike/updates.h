// How large the updates of each parameter are, and what the loss is with other ones.
#pragma once

#include "spike/moments.h"

namespace nanhunt {

// g is this step's gradient, and m and v are the moments after bias correction. A figure is 0 if
// the optimizer has no such moment.
struct Update : Moments {
  double relative_size = 0;  // Of this step's update, against the parameter.
  // The root mean of g² / v after this step, about 1 when settled. Adafactor clips by this figure.
  double excess = 0;
  // m / sqrt(v) before this step, relative to what gradients of pure noise give.
  double last_size = 0;
  // The update is about this times m, or times m / sqrt(v): minus the effective learning rate.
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

// Measures the loss on this step's batch after a part of this step's update.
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
