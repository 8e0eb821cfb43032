#pragma once

#include "diagnose/session.h"
#include "finding/finding.h"

namespace nanhunt {

// Asks a second device whether the report's first finding is mathematics, rounding, a kernel or
// suspect hardware, and corrects the finding if the first device was at fault. `base` has run.
void add_second_opinion(Session& session, Replay& base, Report& report);

}  // namespace nanhunt
