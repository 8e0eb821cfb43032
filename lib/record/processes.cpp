#include "record/processes.h"

#include <sys/prctl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "tensor/error.h"

namespace nanhunt {
namespace {

// Positions in /proc/PID/stat, counted from the field after the name.
constexpr size_t kState = 0;
constexpr size_t kParent = 1;
constexpr size_t kThreads = 17;
constexpr size_t kIgnoredSignals = 30;

// Empty if the process is gone, or a zombie.
std::vector<std::string> stat_of(pid_t process) {
  std::ifstream file(cat("/proc/", process, "/stat"));
  std::string text;
  std::getline(file, text, '\0');
  std::istringstream words(text.substr(text.rfind(')') + 1));
  std::vector<std::string> fields{std::istream_iterator<std::string>(words), {}};
  if (fields.size() <= kIgnoredSignals || (fields[kState] == "Z" && fields[kThreads] == "1")) {
    fields.clear();
  }
  return fields;
}

void rename_process(const char* name) {
  prctl(PR_SET_NAME, name);
  size_t length = 0;
  for (const std::string& argument : own_arguments()) {
    length += argument.size() + 1;
  }
  // Overwrites argv, which is contiguous. When run through ld.so, argv starts with the loader's own
  // arguments, and is left alone.
  if (length > 0 && own_arguments().front() == program_invocation_name) {
    std::memset(program_invocation_name, 0, length);
    std::string_view(name).copy(program_invocation_name, length - 1);
  }
}

}  // namespace

std::vector<pid_t> children_of(pid_t parent) {
  std::vector<pid_t> children;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error); !error && entry != end(entry);
       entry.increment(error)) {
    if (const pid_t process = std::atoi(entry->path().filename().c_str()); process > 0) {
      const std::vector<std::string> fields = stat_of(process);
      if (!fields.empty() && std::stoi(fields[kParent]) == parent) {
        children.push_back(process);
      }
    }
  }
  return children;
}

bool is_running(pid_t process) {
  return !stat_of(process).empty();
}

bool ignores_signal(pid_t process, int number) {
  const std::vector<std::string> fields = stat_of(process);
  return !fields.empty() && (std::stoull(fields[kIgnoredSignals]) >> (number - 1) & 1U) != 0;
}

std::vector<std::string> own_arguments() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> arguments;
  for (std::string argument; std::getline(file, argument, '\0');) {
    arguments.push_back(argument);
  }
  return arguments;
}

std::pair<pid_t, Descriptor> fork_helper(const char* name) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("a socket cannot be made: ", std::strerror(errno));
  }
  Descriptor ours(ends[0]);
  Descriptor theirs(ends[1]);
  const pid_t helper = fork();
  require(helper >= 0, "a process cannot be started: ", std::strerror(errno));
  if (helper > 0) {
    return {helper, std::move(ours)};
  }
  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, nullptr);
  rename_process(name);
  return {0, std::move(theirs)};
}

}  // namespace nanhunt
