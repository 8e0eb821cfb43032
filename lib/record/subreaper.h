// The helper process between `nanhunt record` and its command. `ps` shows it as "keeper".
#pragma once

#include <sys/types.h>

#include <csignal>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "trace/descriptor.h"

namespace nanhunt {

// Starts the command, and adopts its orphans (PR_SET_CHILD_SUBREAPER). The command stays in the
// process group of `record`, so it keeps the terminal. The subreaper moves to a new session, so it
// survives a SIGKILL to `record` or to that group, and then kills all that the command has started.
class Subreaper {
 public:
  // The command does not run until start(). If `record` is killed, `scratch` is removed.
  Subreaper(const std::vector<std::string>& command, const sigset_t& mask,
            const std::filesystem::path& scratch);
  // Ends the subreaper, and leaves any orphans running.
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
