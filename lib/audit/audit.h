// Finding what is one batch from failing in steps that are healthy.
#pragma once

#include "finding/finding.h"
#include "session/session.h"
#include "trace/runs.h"

namespace nanhunt {

// Looks at every trace, and gives each trap once. If a step fails already, or may have failed
// unseen, the report is that of bisect instead.
Report audit_runs(const Runs& runs, const Settings& settings);

}  // namespace nanhunt
