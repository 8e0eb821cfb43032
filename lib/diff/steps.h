// Which step of one run stands for which of the other.
#pragma once

#include "finding/run_diff.h"
#include "trace/runs.h"

namespace nanhunt {

using TracePair = Both<const TraceFile*>;

// The one run that the path means. Throws Error if there is none with a trace.
Run run_at(const std::string& path, std::vector<std::string>& notes);

// In order, each with its ranks in order. The notes tell of steps that are left out or renumbered.
std::vector<std::vector<TracePair>> common_steps(const Both<Run>& runs,
                                                 std::vector<std::string>& notes);

// As in "steps 0, 5 and 10".
std::string kept_steps(const Run& run);

}  // namespace nanhunt
