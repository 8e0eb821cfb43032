// One line of progress on standard error, which appears only once the work has taken a while.
#pragma once

#include <string>

namespace nanhunt {

void show_progress(const std::string& task, int done, int total);
void clear_progress();

}  // namespace nanhunt
