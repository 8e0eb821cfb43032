// The curves and events in a run log, which `nanhunt history` shows.
#pragma once

#include <optional>

#include "graph/curve.h"

namespace nanhunt {

class Fields;

struct LoggedEvent {
  std::string kind;
  int64_t step = 0;
  std::string message;
  std::optional<int64_t> since;  // For a spike: the last step at the usual level.
};

// The steps of one watcher, in one process.
struct LoggedWatcher {
  std::string process;
  std::optional<int64_t> rank;
  std::string name;
  std::string framework;
  Curves curves;
  std::map<int64_t, ParameterCurves> norms;  // By the step that they lead up to.
  std::vector<LoggedEvent> events;
};

// Take a `history` line and a `norms` line. They throw Error if it is damaged.
void add_history(const Fields& line, LoggedWatcher& watcher);
void add_norms(const Fields& line, LoggedWatcher& watcher);

}  // namespace nanhunt
