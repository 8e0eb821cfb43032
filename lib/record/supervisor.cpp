#include "record/supervisor.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <set>
#include <tuple>

#include "record/processes.h"
#include "record/signals.h"
#include "record/subreaper.h"

namespace nanhunt {
namespace {

using Clock = std::chrono::steady_clock;

// How long a command gets to end by itself once a process stops, and then after SIGTERM.
constexpr std::chrono::seconds kGrace{15};
// The same for a launcher whose training process has already gone.
constexpr std::chrono::seconds kLauncherGrace{2};
constexpr int kPollMilliseconds = 200;
constexpr int kOrphanPollMilliseconds = 20;
constexpr int kShellSignalBase = 128;

class Supervisor {
 public:
  Supervisor(const std::vector<std::string>& command, const std::filesystem::path& scratch)
      : subreaper_(command, signals_.before(), scratch), group_listener_(subreaper_.socket()) {}

  int run(RunLogReader& log) {
    subreaper_.start();
    while (!wait_for(subreaper_.socket(), kPollMilliseconds)) {
      pass_on_signal();
      log.read_new_lines();
      if (const std::optional<int> process = log.stopping()) {
        enforce_stop(*process);
      }
    }
    const int status = subreaper_.wait();
    // A signal to the group may have killed the command before it was read here.
    while (take_signal()) {
    }
    if (const std::optional<int> number = fatal_signal(status)) {
      end_orphans(*number);
    }
    return status;
  }

 private:
  // A signal ends the wait too.
  bool wait_for(int descriptor, int milliseconds) const {
    std::array<pollfd, 2> sources = {{{descriptor, POLLIN, 0}, {signals_.descriptor(), POLLIN, 0}}};
    poll(sources.data(), sources.size(), milliseconds);
    return sources[0].revents != 0;
  }

  std::optional<int> take_signal() {
    const std::optional<int> number = signals_.take();
    if (number) {
      went_to_group_[*number] = group_listener_.also_received(*number);
    }
    return number;
  }

  bool already_received(pid_t process, int number) {
    return went_to_group_[number] && getpgid(process) == getpgrp();
  }

  void pass_on_signal() {
    const std::optional<int> number = take_signal();
    if (number && !already_received(subreaper_.command(), *number) &&
        !wait_for(subreaper_.socket(), 0)) {
      kill(subreaper_.command(), *number);
    }
  }

  // The process that failed exits by itself, but its launcher may not. After a grace period the
  // launcher gets SIGTERM, and after another SIGKILL.
  void enforce_stop(pid_t stopping) {
    if (!has_terminated_) {
      const auto grace = is_running(stopping) ? kGrace : kLauncherGrace;
      deadline_ = std::min(deadline_, Clock::now() + grace);
    }
    if (Clock::now() >= deadline_) {
      kill(subreaper_.command(), has_terminated_ ? SIGKILL : SIGTERM);
      has_terminated_ = true;
      deadline_ = Clock::now() + kGrace;
    }
  }

  // The signal that ended the command, if `record` received or sent it. Otherwise the command ended
  // by itself, and what it leaves running, such as a server, is left alone.
  std::optional<int> fatal_signal(int status) const {
    const int number =
        WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - kShellSignalBase;
    if (went_to_group_.contains(number)) {
      return number;
    }
    const bool terminated = has_terminated_ || went_to_group_.contains(SIGTERM);
    return terminated ? std::optional(SIGTERM) : std::nullopt;
  }

  // A shell dies without passing its signal on, so its orphans get the signal here. They may be
  // saving a checkpoint, so this waits for them. They are killed only if the run has failed and the
  // grace period is over, or if the user sends another signal.
  void end_orphans(int number) {
    std::set<pid_t> signalled;
    bool force = false;
    // A process that is being reparented can be missed by one scan of /proc, so this needs two.
    for (int empty_scans = 0; empty_scans < 2;) {
      const std::vector<pid_t> orphans = subreaper_.children();
      force = force || (has_terminated_ && Clock::now() >= deadline_);
      const auto remains = [&](pid_t orphan) {
        if (force) {
          return kill(orphan, SIGKILL) == 0;
        }
        const int chosen = ignores_signal(orphan, number) ? SIGTERM : number;
        const bool is_due = signalled.insert(orphan).second && !already_received(orphan, chosen);
        return kill(orphan, is_due ? chosen : 0) == 0;
      };
      empty_scans = std::ranges::count_if(orphans, remains) == 0 ? empty_scans + 1 : 0;
      wait_for(-1, kOrphanPollMilliseconds);
      const int next = signals_.take().value_or(0);
      force = force || next == SIGINT || next == SIGTERM || next == SIGQUIT;
    }
  }

  BlockedSignals signals_;
  Subreaper subreaper_;
  GroupSignalListener group_listener_;
  std::map<int, bool> went_to_group_;  // For each signal, as of its last arrival.
  Clock::time_point deadline_ = Clock::time_point::max();
  bool has_terminated_ = false;
};

}  // namespace

int supervise(const std::vector<std::string>& command, RunLogReader& log,
              const std::filesystem::path& scratch) {
  return Supervisor(command, scratch).run(log);
}

int propagate_exit(int status) {
  if (!WIFSIGNALED(status)) {
    return WEXITSTATUS(status);
  }
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::ignore = std::signal(WTERMSIG(status), SIG_DFL);
  std::ignore = std::raise(WTERMSIG(status));
  return kShellSignalBase + WTERMSIG(status);
}

}  // namespace nanhunt
