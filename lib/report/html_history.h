#pragma once

#include <ostream>

#include "finding/history.h"

namespace nanhunt {

// The section of a trace's page. The script finds the history under `runs` in the page's data.
void write_earlier_steps(std::ostream& out, const RunHistory& history);

}  // namespace nanhunt
