// Which event of a failed step is its fault.
#pragma once

#include "diagnose/fault.h"

namespace nanhunt {

// Empty if no op can be blamed. The repairs refer to `replay`, which must outlive them.
std::optional<Fault> find_fault(Replay& replay, const Symptom& symptom);

// For a failure that the replay does not have, or may not look into: goes by the recorded counts.
std::optional<Fault> find_recorded_fault(Replay& replay, const std::optional<Symptom>& symptom);

}  // namespace nanhunt
