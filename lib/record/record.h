// Runs a command whose Pythons load nanhunt's hooks. They report back through the run log.
#pragma once

#include <functional>

#include "trace/runs.h"

namespace nanhunt {

struct RecordOptions {
  std::string path = "nanhunt-traces";
  int64_t from_step = 0;
  bool spikes = false;
  std::optional<int64_t> keep_every;
  std::optional<int64_t> max_trace_bytes;
  std::string keep_tensors = "all";
  std::string on_failure = "stop";
  std::vector<std::string> ignore;
  std::vector<std::string> command;
  std::function<void(const std::string&)> warn;
};

struct Recorded {
  int wait_status = 0;
  Run run;
};

Recorded record(const RecordOptions& options);

}  // namespace nanhunt
