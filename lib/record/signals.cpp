#include "record/signals.h"

#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <chrono>
#include <cstring>
#include <thread>
#include <tuple>

#include "record/processes.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

// How long to wait for the sender to reach the listener too: a scheduler signals processes one by
// one, and `timeout` signals its child before the group.
constexpr std::chrono::milliseconds kSenderTime{50};

bool take_pending(int number) {
  sigset_t wanted;
  sigemptyset(&wanted);
  sigaddset(&wanted, number);
  const timespec no_time{};
  return sigtimedwait(&wanted, nullptr, &no_time) == number;
}

}  // namespace

BlockedSignals::BlockedSignals() {
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU}) {
    sigaddset(&blocked, number);
  }
  descriptor_ = Descriptor(signalfd(-1, &blocked, SFD_NONBLOCK | SFD_CLOEXEC));
  require(descriptor_ >= 0, "signals cannot be passed on: ", std::strerror(errno));
  // If SIGCHLD is ignored, the kernel discards the command's exit status.
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  pthread_sigmask(SIG_BLOCK, &blocked, &before_);
}

BlockedSignals::~BlockedSignals() {
  // A signal that arrived as the command ended was meant for it, and must not kill `record`.
  while (take()) {
  }
  pthread_sigmask(SIG_SETMASK, &before_, nullptr);
}

std::optional<int> BlockedSignals::take() const {
  signalfd_siginfo info{};
  if (read(descriptor_, &info, sizeof info) <= 0) {
    return std::nullopt;
  }
  return static_cast<int>(info.ssi_signo);
}

GroupSignalListener::GroupSignalListener(int unwanted) {
  std::tie(process_, socket_) = fork_helper("witness");
  if (process_ == 0) {
    close(unwanted);
    for (int number = 0; recv(socket_, &number, sizeof number, 0) > 0;) {
      const bool got = take_pending(number);
      send(socket_, &got, sizeof got, MSG_NOSIGNAL);
    }
    _exit(0);
  }
}

GroupSignalListener::~GroupSignalListener() {
  kill(process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

bool GroupSignalListener::also_received(int number) const {
  std::this_thread::sleep_for(kSenderTime);
  take_pending(number);
  // The listener may still be stopped, if the group was stopped and only `record` was continued.
  kill(process_, SIGCONT);
  bool got = false;
  send(socket_, &number, sizeof number, MSG_NOSIGNAL);
  recv(socket_, &got, sizeof got, 0);
  return got;
}

}  // namespace nanhunt
