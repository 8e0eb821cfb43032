#include "trace/library_guard.h"

#include <sys/time.h>

#include <algorithm>
#include <string_view>

#include "tensor/exit_status.h"

namespace nanhunt {
namespace {

std::string_view fatal_message;
// Endless recursion leaves no room on the stack itself.
std::array<char, size_t{1} << 16> handler_stack;

void on_fatal_signal(int /*signal*/) {
  exit_unusable(fatal_message);
}

void limit_cpu_time(int seconds) {
  const itimerval timer{.it_interval = {}, .it_value = {seconds, 0}};
  setitimer(ITIMER_PROF, &timer, nullptr);
}

}  // namespace

LibraryGuard::LibraryGuard(const std::string& sentence, int cpu_seconds)
    : line_("nanhunt: " + sentence) {
  std::ranges::replace_if(
      line_, [](unsigned char byte) { return byte < ' '; }, '?');
  fatal_message = line_ += '\n';
  stack_t stack{};
  stack.ss_sp = handler_stack.data();
  stack.ss_size = handler_stack.size();
  sigaltstack(&stack, nullptr);
  struct sigaction action {};
  action.sa_handler = on_fatal_signal;
  action.sa_flags = SA_ONSTACK;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], &action, &earlier_[i]);
  }
  limit_cpu_time(cpu_seconds);
}

LibraryGuard::~LibraryGuard() {
  limit_cpu_time(0);
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], &earlier_[i], nullptr);
  }
}

}  // namespace nanhunt
