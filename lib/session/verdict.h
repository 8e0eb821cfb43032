#pragma once

#include "blame/symptom.h"
#include "finding/finding.h"

namespace nanhunt {

// The outputs that made the run a failure when it was recorded, as far as their counts tell.
std::vector<const Output*> outputs_bad_when_recorded(const Trace& trace);

// Found only if the step fails in this replay and the recording does not contradict that. Clean
// only if it failed in neither.
Verdict verdict_of(Replay& replay, const std::optional<Symptom>& symptom);

}  // namespace nanhunt
