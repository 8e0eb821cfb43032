// Which elements of which values a cut needs, as in the bounds inference of a compiler.
#pragma once

#include "reduce/cut.h"

namespace nanhunt {

struct KeptOp {
  std::optional<BodyCut> body;
  std::vector<std::optional<Box>> operands;  // Empty for one that is left out.
  std::vector<std::optional<Box>> results;
};

struct Demand {
  std::map<int, KeptOp> ops;
  std::map<int, std::vector<Layout>> reads;  // By value.
};

Demand demand_of(Replay& replay, const CutPlan& plan);

}  // namespace nanhunt
