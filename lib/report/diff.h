// The comparison of two runs, in the words and types that the formats share.
#pragma once

#include "finding/run_diff.h"

namespace nanhunt {

// As in "at step 3 (a/step-000003.h5 and b/step-000003.h5)"; it follows the verdict.
std::string conclusion_of(const RunDiff& diff);

// With the first difference as its finding.
Report as_report(const RunDiff& diff);
// For the cause of such a finding.
CausePage page_for_difference(std::string_view cause);

}  // namespace nanhunt
