// What the causes about labels and about indexes share.
#pragma once

#include "causes/context.h"

namespace nanhunt {

struct RangeFault {
  Event indexes;  // Marks the bad ones.
  int64_t length = 0;
  bool labels = false;
  bool wraps = false;
  bool looks_one_based = false;
  std::vector<double> values;  // The distinct bad ones.
};

// For an op that raised, or a gather that filled in NaN.
std::optional<RangeFault> find_range_fault(RuleContext& context);

Explanation explain_range_fault(RuleContext& context, const RangeFault& fault,
                                const std::string& noun);

}  // namespace nanhunt
