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

// The command line of this process.
std::vector<std::string> own_arguments();

// Forks a helper process in which all signals are blocked. It gets another name and no arguments,
// so that `pkill nanhunt` does not match it. As with fork(), the pid is 0 in the helper. Each side
// gets its end of a socket pair.
std::pair<pid_t, Descriptor> fork_helper(const char* name);

}  // namespace nanhunt
