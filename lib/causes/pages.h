// The causes' pages of the manual, which the build puts into the command.
#pragma once

#include <string_view>

#include "finding/finding.h"

namespace nanhunt {

// Throws Error if there is no such cause.
CausePage page_for(std::string_view id);
// The page of one cause, or with an empty id all of them.
CausePages explain_causes(std::string_view id);

}  // namespace nanhunt
