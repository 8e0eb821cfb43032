// Finding the traces that a command line means.
#pragma once

#include <string>
#include <vector>

#include "graph/summary.h"

namespace nanhunt {

struct TraceFile {
  std::string path;
  Summary summary;
};

struct TraceList {
  std::vector<TraceFile> files;  // By step, then rank.
  // Why each file of a folder that could not be read was passed over.
  std::vector<std::string> unreadable;
};

// A file stands for itself and a folder for its last run. With no paths: the newer of ./trace.h5
// and the last run in ./nanhunt-traces. Unless `allow_empty`, finding none is an Error.
TraceList find_traces(const std::vector<std::string>& paths, bool allow_empty);

// The earliest trace that failed when recorded, else the last. Among the ranks of that step, one
// that failed before it received anything bad.
const TraceFile& most_telling(const TraceList& list);

}  // namespace nanhunt
