// Finding what broke a step, or the first bad step of a run.
#pragma once

#include "finding/finding.h"
#include "session/session.h"
#include "trace/runs.h"

namespace nanhunt {

Report bisect_step(Session& session);
// What bisect_step() does with a trace that has a spike.
Report bisect_spike(Session& session);
// Explains the earliest of the run's spikes that has a trace, on the rank where it is highest.
Report bisect_spikes(const Run& run, const Settings& settings);

// Takes the traces that the ranks wrote of one step. It chooses a rank by the recorded counts, and
// replays only that one.
Report bisect_ranks(std::span<const TraceFile> files, const Settings& settings);

// Reads the summaries first, and replays O(log n) of the traces.
Report bisect_steps(const std::vector<TraceFile>& files, const Settings& settings);

// With a log, a run is clean only if that shows checked steps and no failure.
Report bisect_run(const Run& run, const Settings& settings);
// Reports on the run that matters most, and names the others that failed.
Report bisect_runs(const Runs& runs, const Settings& settings);

// Adds how many steps were checked, and the bad ones that were no failure.
void add_log(const RunLog& log, Report& report);
void name_earlier_runs(const Runs& runs, Report& report);

}  // namespace nanhunt
