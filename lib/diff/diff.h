// Comparing two runs. docs/diff.md has the method.
#pragma once

#include "finding/run_diff.h"
#include "session/session.h"

namespace nanhunt {

// Each path is a trace, a run log or a folder. Throws Error if one cannot be read.
RunDiff diff_runs(const Both<std::string>& paths, const Settings& settings);

}  // namespace nanhunt
