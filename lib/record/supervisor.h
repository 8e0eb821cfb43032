// Running a command as if nothing stood between it and its caller.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "trace/run_log.h"

namespace nanhunt {

// Gives the wait status. Each signal reaches the command once, and if one ends it, what it has
// started ends too. Once the log says that a process stops for a failure, so must the command.
int supervise(const std::vector<std::string>& command, RunLogReader& log,
              const std::filesystem::path& scratch);

// Ends this process by the signal in the wait status, if there is one. Else gives the exit status.
int propagate_exit(int status);

}  // namespace nanhunt
