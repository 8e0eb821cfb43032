// Runs one op of a replay on a second device too, and says why the two differ.
#pragma once

#include "finding/comparison.h"
#include "replay/replay.h"

namespace nanhunt {

class OpComparer {
 public:
  OpComparer(Replay& replay, Backend& second, int threads);

  // Both devices get the replay's operands, so that no earlier rounding adds up. Empty if they
  // agree in class and within rounding. The op must have a body. Throws Unavailable.
  std::optional<Difference> compare(int op);

 private:
  Replay& replay_;
  Backend& second_;
  std::unique_ptr<Backend> cpu_;
};

}  // namespace nanhunt
