// Starts the Python half of `nanhunt doctor`.
#pragma once

#include <filesystem>
#include <string>

namespace nanhunt {

// Replaces this process, which is `command`. `chosen` is a Python, an environment or empty. Throws
// Error if it cannot be run.
[[noreturn]] void exec_checkup(const std::filesystem::path& command, const std::string& chosen);

}  // namespace nanhunt
