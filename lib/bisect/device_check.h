#pragma once

#include "finding/finding.h"
#include "session/session.h"

namespace nanhunt {

// Asks a second device whether the report's first finding is mathematics, rounding, a kernel or
// suspect hardware, and corrects the finding if the first device was at fault. `base` has run.
void check_on_second_device(Session& session, Replay& base, Report& report);

}  // namespace nanhunt
