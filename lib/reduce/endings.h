// Where a reduced trace can stop, and still fail.
#pragma once

#include "diagnose/fault.h"
#include "reduce/cut.h"

namespace nanhunt {

// The nearest to the birth and the smallest first.
std::vector<Ending> endings_for(Replay& replay, const Fault& fault);

// The ending that the trace has.
Ending ending_of(const Trace& trace);

}  // namespace nanhunt
