#include "record/subreaper.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cstring>
#include <tuple>

#include "record/processes.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

struct Message {
  enum Kind : int { kStarted, kCannotRun, kEnded } kind;
  int value;  // The process id, errno or the wait status.
};

void send_message(int socket, Message message) {
  send(socket, &message, sizeof message, MSG_NOSIGNAL);
}

std::optional<Message> receive_message(int socket) {
  Message message{};
  return recv(socket, &message, sizeof message, 0) > 0 ? std::optional(message) : std::nullopt;
}

[[noreturn]] void exec_command(std::vector<std::string> command, const sigset_t& mask, int socket) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& argument : command) {
    arguments.push_back(argument.data());
  }
  arguments.push_back(nullptr);
  if (receive_message(socket)) {
    sigprocmask(SIG_SETMASK, &mask, nullptr);
    execvp(arguments[0], arguments.data());
    send_message(socket, {Message::kCannotRun, errno});
  }
  _exit(1);
}

// A subreaper adopts the children of those that it kills, so this reaches every generation.
void kill_descendants() {
  for (bool any = true; any;) {
    any = false;
    for (const pid_t child : children_of(getpid())) {
      if (kill(child, SIGKILL) == 0) {
        waitpid(child, nullptr, 0);
        any = true;
      }
    }
  }
}

void reap_until_hangup(pid_t command, int socket) {
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  const Descriptor endings(signalfd(-1, &child_ended, SFD_NONBLOCK));
  std::array<pollfd, 2> sources = {{{socket, POLLRDHUP, 0}, {endings, POLLIN, 0}}};
  while (sources[0].revents == 0) {
    signalfd_siginfo ignored{};
    std::ignore = read(endings, &ignored, sizeof ignored);
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (ended == command) {
        send_message(socket, {Message::kEnded, status});
      }
    }
    poll(sources.data(), sources.size(), 1000);
  }
}

[[noreturn]] void run_subreaper(const std::vector<std::string>& command, const sigset_t& mask,
                                int socket, const std::filesystem::path& scratch) noexcept {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  setenv("NANHUNT_RECORD_PID", std::to_string(getpid()).c_str(), 1);
  const pid_t child = fork();
  if (child == 0) {
    exec_command(command, mask, socket);
  }
  if (child < 0) {
    send_message(socket, {Message::kCannotRun, errno});
    _exit(1);
  }
  setsid();
  send_message(socket, {Message::kStarted, child});
  reap_until_hangup(child, socket);
  kill_descendants();
  std::error_code ignored;
  std::filesystem::remove_all(scratch, ignored);
  _exit(0);
}

}  // namespace

Subreaper::Subreaper(const std::vector<std::string>& command, const sigset_t& mask,
                     const std::filesystem::path& scratch)
    : program_(command.front()) {
  std::tie(pid_, socket_) = fork_helper("keeper");
  if (pid_ == 0) {
    run_subreaper(command, mask, socket_, scratch);
  }
  const Message first = receive_message(socket_).value_or(Message{Message::kCannotRun, ECHILD});
  require(first.kind == Message::kStarted, program_,
          " cannot be run: ", std::strerror(first.value));
  command_ = first.value;
}

Subreaper::~Subreaper() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Subreaper::start() const {
  send_message(socket_, {Message::kStarted, 0});
}

int Subreaper::wait() {
  // If the subreaper is killed, so is the command.
  const Message last =
      receive_message(socket_).value_or(Message{Message::kEnded, W_EXITCODE(0, SIGKILL)});
  require(last.kind == Message::kEnded, program_, " cannot be run: ", std::strerror(last.value));
  return last.value;
}

std::vector<pid_t> Subreaper::children() const {
  return children_of(pid_);
}

}  // namespace nanhunt
