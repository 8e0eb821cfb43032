#include "progress.h"

#include <unistd.h>

#include <chrono>
#include <csignal>
#include <iostream>
#include <utility>

#include "tensor/error.h"

namespace nanhunt {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr std::string_view kEraseLine = "\r\x1b[K";

Clock::time_point next_update = Clock::now() + 500ms;
bool showing = false;

// The shell must still see that the signal ended the command.
void erase_and_end(int signal) {
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, kEraseLine.data(), kEraseLine.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

}  // namespace

void show_progress(const std::string& task, int done, int total) {
  if (const Clock::time_point now = Clock::now(); now >= next_update) {
    next_update = now + 100ms;
    if (!std::exchange(showing, true) && std::signal(SIGINT, erase_and_end) == SIG_IGN) {
      std::signal(SIGINT, SIG_IGN);
    }
    std::cerr << cat(kEraseLine, task, ": op ", done, " of ", total) << std::flush;
  }
}

void clear_progress() {
  if (showing) {
    showing = false;
    std::cerr << kEraseLine << std::flush;
  }
}

}  // namespace nanhunt
