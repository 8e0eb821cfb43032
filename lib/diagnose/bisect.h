// Finding what broke a step, or the first bad step of a run.
#pragma once

#include "diagnose/session.h"
#include "finding/finding.h"
#include "trace/folder.h"

namespace nanhunt {

Report bisect_step(Session& session);

// Takes the traces that the ranks wrote of one step. It chooses a rank by the recorded counts, and
// replays only that one.
Report bisect_ranks(std::span<const TraceFile> files, const Settings& settings);

// Reads the summaries first, and replays O(log n) of the traces.
Report bisect_run(const TraceList& traces, const Settings& settings);

}  // namespace nanhunt
