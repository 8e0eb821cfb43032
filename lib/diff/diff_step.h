// The first difference within one step.
#pragma once

#include "diff/leaves.h"

namespace nanhunt {

struct StepDiff {
  DiffVerdict verdict = DiffVerdict::Same;
  std::optional<FirstDifference> first{};
  bool is_from_peers = false;  // Another rank's traces can say more.
  std::string why_inconclusive{};
  std::vector<std::string> notes{};
  // Replays both steps. The StepPair must still exist.
  std::function<std::vector<AlignedOps>()> side_by_side{};
};

StepDiff diff_step(StepPair& step, const EarlierSteps& earlier_steps);

}  // namespace nanhunt
