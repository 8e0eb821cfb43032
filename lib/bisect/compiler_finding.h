#pragma once

#include "blame/symptom.h"
#include "finding/finding.h"
#include "session/session.h"

namespace nanhunt {

// Empty unless the compiled step failed, and its ops, run one by one, do not. `symptom` is the
// base's.
std::optional<Finding> compiler_finding(Session& session, Replay& base,
                                        const std::optional<Symptom>& symptom);

}  // namespace nanhunt
