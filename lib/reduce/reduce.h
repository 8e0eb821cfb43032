// Cutting a failing step down to something that can be shared.
#pragma once

#include "finding/overview.h"
#include "session/session.h"

namespace nanhunt {

// The smallest trace that the search finds in which the first fault has the same cause and op.
// Says in `reduction` what was done. Throws Error if no op of the step can be blamed.
Trace reduce_step(Session& session, Reduction& reduction);

struct ReduceOptions {
  std::string target;
  bool strip = false;
  bool whole = false;  // Nothing is cut; the trace is only converted or stripped.
};

// Throws Error unless a reduced trace may be written there.
void check_target(const std::string& source, const std::string& target);
Reduction reduce_to_file(Session& session, const ReduceOptions& options);

// Drops source text, paths, and what tells the machine or the run.
void strip(Trace& trace);

}  // namespace nanhunt
