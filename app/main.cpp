#include <malloc.h>

#include <iostream>

#include "commands.h"
#include "graph/summary.h"
#include "progress.h"
#include "report/terminal.h"
#include "session/session.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

struct Subcommand {
  const char* name;
  const char* job;
  Action (*set_up)(CLI::App&);
};

constexpr auto kSubcommands = std::to_array<Subcommand>({
    {"record", "Run a training command, and catch its first bad step", set_up_record},
    {"replay", "Run a recorded step again, and list what holds NaN or Inf", set_up_replay},
    {"bisect", "Find where a failure was born, name its cause and try a fix", set_up_bisect},
    {"show", "Show what a trace holds, or check a checkpoint for NaN and Inf", set_up_show},
    {"history", "Show a run's loss, norms and rate over time, and what moved first",
     set_up_history},
    {"diff", "Find the first difference between two runs that is not rounding", set_up_diff},
    {"reduce", "Cut a failing step down to a small trace that fails the same way", set_up_reduce},
    {"audit", "Find the traps in a healthy step that have not fired yet", set_up_audit},
    {"explain", "Explain a cause, or list them", set_up_explain},
    {"doctor", "Try each installed framework on a planted fault", set_up_doctor},
});

int run(int argc, char** argv) {
  CLI::App app("Finds the op where a training run's NaN was born, and says why.", "nanhunt");
  app.set_version_flag("--version", cat("nanhunt ", NANHUNT_VERSION, "\ntrace format ",
                                        kTraceFormat, "\nbackends: ", installed_backends()));
  app.require_subcommand(0, 1);
  app.footer("Exit status: 0 clean, 1 a failure was found, 2 unusable input, 3 inconclusive.");
  std::vector<std::pair<CLI::App*, Action>> actions;
  for (const Subcommand& subcommand : kSubcommands) {
    CLI::App* command = app.add_subcommand(subcommand.name, subcommand.job);
    actions.emplace_back(command, subcommand.set_up(*command));
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    fail(error.what(), " (see `nanhunt --help`)");
  }
  for (const auto& [command, action] : actions) {
    if (command->parsed()) {
      return action();
    }
  }
  fail("a subcommand is needed (see `nanhunt --help`)");
}

// Blame makes and drops masks of many megabytes, and fresh pages cost more than the work on them.
void reuse_freed_memory() {
#ifdef __GLIBC__
  constexpr int kLargestFromHeap = 32 << 20;  // The most that glibc allows.
  constexpr int kMostKeptBytes = 256 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargestFromHeap);
  mallopt(M_TRIM_THRESHOLD, kMostKeptBytes);
#endif
}

int refuse(std::string_view message) {
  clear_progress();
  std::cerr << "nanhunt: " << printable(message) << '\n';
  return kUnusable;
}

}  // namespace
}  // namespace nanhunt

int main(int argc, char** argv) {
  nanhunt::reuse_freed_memory();
  try {
    return nanhunt::run(argc, argv);
  } catch (const std::bad_alloc&) {
    return nanhunt::refuse("there is not enough memory to replay this trace");
  } catch (const std::exception& error) {
    return nanhunt::refuse(error.what());
  }
}
