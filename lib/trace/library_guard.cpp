#include "trace/library_guard.h"

#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <string_view>

namespace nanhunt {
namespace {

constexpr int kUnusableInput = 2;

std::string_view last_words;
// Endless recursion leaves no room on the stack itself.
std::array<char, size_t{1} << 16> handler_stack;

void give_up(int /*signal*/) {
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, last_words.data(), last_words.size());
  _exit(kUnusableInput);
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
  last_words = line_ += '\n';
  stack_t stack{};
  stack.ss_sp = handler_stack.data();
  stack.ss_size = handler_stack.size();
  sigaltstack(&stack, nullptr);
  struct sigaction action {};
  action.sa_handler = give_up;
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
