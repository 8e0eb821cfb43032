// The process between `nanhunt record` and its command.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "trace/descriptor.h"

namespace nanhunt {

// Starts the command, and adopts its orphans. The command stays in our process group, so it keeps
// the terminal. The keeper leaves our session, so it outlives a SIGKILL to us or to that group, and
// then kills all that the command has started.
class Subreaper {
 public:
  // The command waits for `start`. If we are killed, `scratch` is removed.
  Subreaper(const std::vector<std::string>& command, const sigset_t& mask,
            const std::filesystem::path& scratch);
  // Lets go of whatever still runs.
  ~Subreaper();
  Subreaper(const Subreaper&) = delete;
  Subreaper& operator=(const Subreaper&) = delete;

  void start() const;
  pid_t command() const { return command_; }
  // Readable once the command has ended.
  int socket() const { return socket_; }
  // The wait status. Throws Error if the command could not be run.
  int wait();
  // The command, while it runs, and the orphans.
  std::vector<pid_t> children() const;

 private:
  std::string program_;
  Descriptor socket_;
  pid_t pid_ = 0;
  pid_t command_ = 0;
};

}  // namespace nanhunt
