// Puts the history of a run together, from its logs or from one trace.
#pragma once

#include "finding/history.h"
#include "graph/trace.h"
#include "trace/runs.h"

namespace nanhunt {

// The figures are those of the trace's own step, if they are known.
RunHistory history_of(const Trace& trace, std::optional<double> loss,
                      std::optional<double> gradient_norm = std::nullopt);
// The logs are those of one run.
RunHistory history_of(const std::vector<RunLog>& logs);

// For a folder, a log or a trace; with an empty path, the default places. Throws Error if no run
// there has a history that can be read.
HistoryReport read_history(const std::string& path);

}  // namespace nanhunt
