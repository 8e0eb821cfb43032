#pragma once

#include "finding/profile.h"
#include "replay/replay.h"

namespace nanhunt {

// Gives the report its profile, and a map of the bad elements to each finding that lacks one.
void add_profile(Replay& replay, Report& report);

// Null where this replay does not have the finding's bad elements.
std::shared_ptr<const ElementMap> map_bad_elements(Replay& replay, const Finding& finding);

}  // namespace nanhunt
