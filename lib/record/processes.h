// Small operations on Linux processes.
#pragma once

#include <sys/types.h>

#include <string>
#include <utility>
#include <vector>

#include "trace/descriptor.h"

namespace nanhunt {

// Without zombies.
std::vector<pid_t> children_of(pid_t parent);
bool is_running(pid_t process);
bool ignores_signal(pid_t process, int number);

// Those of this process, as they were typed.
std::vector<std::string> own_arguments();

// Forks a helper in which all signals are blocked. It has another name and no arguments, so that
// `pkill nanhunt` passes it over. Each side gets its end of a socket, and the helper the id 0.
std::pair<pid_t, Descriptor> fork_helper(const char* name);

}  // namespace nanhunt
