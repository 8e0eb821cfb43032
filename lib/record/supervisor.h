// Running a command so that signals and exit status behave as if it had been run directly.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "trace/run_log.h"

namespace nanhunt {

// Runs the command, and gives its wait status. Each signal reaches the command once. If a signal
// ends the command, the processes that it leaves get the signal too. If the log says that a process
// is stopping for a failure, the command is terminated after a grace period.
int supervise(const std::vector<std::string>& command, RunLogReader& log,
              const std::filesystem::path& scratch);

// If the wait status says that a signal killed the command, kills this process with the same
// signal. Otherwise gives the command's exit status.
int propagate_exit(int status);

}  // namespace nanhunt
