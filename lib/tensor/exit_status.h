// The exit statuses of the command.
#pragma once

#include <unistd.h>

#include <string_view>

namespace nanhunt {

enum ExitStatus : int { kClean = 0, kFound = 1, kUnusable = 2, kInconclusive = 3, kCaught = 4 };

// Ends the process as an uncaught Error would, from where none can be thrown: a signal handler, or
// a background thread. `line` is written as it is.
[[noreturn]] inline void exit_unusable(std::string_view line) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
  _exit(kUnusable);
}

}  // namespace nanhunt
