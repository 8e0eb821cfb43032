// How much of the loss, or of a gradient, each row of the batch makes.
#pragma once

#include "spike/batch.h"

namespace nanhunt {

// By row. Both lists are empty if no tensor before the sum keeps the rows apart.
struct RowShares {
  std::vector<double> own;       // What each row adds to the loss.
  std::vector<double> if_equal;  // What it would add if all nonzero terms were equal.
};

// These throw Unavailable.
RowShares shares_of_loss(Replay& replay, const Batch& batch, const std::vector<View>& losses);
// For each row, about the norm of what it adds to the gradient, in an arbitrary unit.
std::vector<double> shares_of_gradient(Replay& replay, const Batch& batch, const View& gradient);

// For each slot of the op's body, whether it is computed from one of these values.
std::vector<bool> slots_from(const Trace& trace, int op, const std::vector<bool>& values);

}  // namespace nanhunt
