// Finding the runs and the traces that a command line means.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/summary.h"
#include "trace/run_log.h"

namespace nanhunt {

struct TraceFile {
  std::string path;
  Summary summary;

  bool is_failure() const { return summary.symptom && !summary.handled && !summary.spike; }
};

struct Run {
  std::optional<RunLog> log;
  std::vector<TraceFile> traces;  // By step, then rank.
  // Why each file that may be one of its traces could not be read.
  std::vector<std::string> unreadable;

  // The first step that the log or a trace calls a failure.
  std::optional<int64_t> failed_step() const;
  // The spikes in the log and in the traces, one for each step, the earliest first.
  std::vector<BadStep> spikes() const;
};

struct Runs {
  // The last run of each folder. Failed ones come first, and then newer ones.
  std::vector<Run> last{};
  // Those that a later run in their folder has superseded, newest first.
  std::vector<Run> earlier{};
  // If no run was found and the folder cannot be written: the reason.
  std::string unwritable{};
};

// A trace stands for itself, a run log for its run, and a folder for its last run and that of each
// folder below it. With no paths: the newer of ./trace.h5, a run log beside it, and the runs in
// ./nanhunt-traces. Unless `allow_empty`, finding nothing is an Error.
Runs find_runs(const std::vector<std::string>& paths, bool allow_empty);

// Where a recorder that is given this path puts its run log.
std::string trace_folder(const std::string& path);
// The log, with the traces that the recorder wrote for that path.
Run run_of(RunLog log, const std::string& path);

// The other logs of its run in the same folder. Each rank may have its own.
std::vector<RunLog> logs_beside(const RunLog& log);

// The trace of the earliest spike, from the rank where it rose most. Null if there is no spike.
const TraceFile* first_spike(const std::vector<TraceFile>& files);

// The trace to use when the user names none: the earliest failure, else the earliest spike or
// handled step, else the last trace. Among the ranks of that step, it prefers one that failed
// before it received NaN or Inf. Throws Error if the step that failed has no trace.
const TraceFile& default_trace(const Runs& runs);

}  // namespace nanhunt
