#include <algorithm>
#include <iostream>

#include "bisect/bisect.h"
#include "options.h"
#include "record/processes.h"
#include "record/record.h"
#include "record/supervisor.h"
#include "report/terminal.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

void say(const std::string& sentence) {
  std::cerr << "nanhunt: " << printable(sentence) << '\n';
}

// CLI11 takes an argument such as "[a,b]" for a list, and splits it.
void take_verbatim(std::vector<std::string>& command) {
  const std::vector<std::string> typed = own_arguments();
  const auto mark = std::ranges::find(typed, "--");
  if (typed.end() - mark > 1 && mark[1] == command.front()) {
    command.assign(mark + 1, typed.end());
  }
}

void diagnose(const Run& run) {
  if (run.log && !run.log->failures.empty()) {
    const BadStep& first = run.log->failures.front();
    say(first.message.empty() ? cat("step ", first.step, " failed") : first.message);
  }
  try {
    OutputOptions().write_findings(bisect_runs({.last = {run}}, EngineOptions().settings()));
  } catch (const std::exception& error) {
    say(cat("the diagnosis failed: ", error.what()));
  }
}

int conclude(const Recorded& recorded) {
  const std::optional<RunLog>& log = recorded.run.log;
  if (recorded.run.failed_step()) {
    diagnose(recorded.run);
    return kCaught;
  }
  if (log && !log->damage.empty()) {
    say(log->damage);
    return recorded.wait_status == 0 ? kUnusable : propagate_exit(recorded.wait_status);
  }
  if (log && !log->why_blind.empty() && recorded.wait_status == 0) {
    say("a failure could have gone unseen: " + log->why_blind);
    return kInconclusive;
  }
  return propagate_exit(recorded.wait_status);
}

}  // namespace

Action set_up_record(CLI::App& command) {
  auto options = std::make_shared<RecordOptions>();
  options->warn = say;
  command.add_option("-o,--output", options->path, "A folder, or one file if it ends in .h5")
      ->type_name("PATH")
      ->capture_default_str();
  command.add_option("--on-failure", options->on_failure, "What to do after a failure's trace")
      ->check(CLI::IsMember({"stop", "skip", "continue"}))
      ->capture_default_str();
  // As a list, CLI11 would split a pattern such as "[ab]".
  command
      .add_option_function<std::string>(
          "--ignore", [options](const std::string& pattern) { options->ignore.push_back(pattern); },
          "Outputs and state with such a name never count; repeatable")
      ->type_name("PATTERN")
      ->trigger_on_parse();
  command.add_flag("--spikes", options->spikes,
                   "Also write the step at which the loss jumps or climbs");
  command.add_option("--from-step", options->from_step, "Leave the steps before N unrecorded")
      ->type_name("N");
  command.add_option("--keep-every", options->keep_every, "Also write every Nth healthy step")
      ->type_name("N");
  command
      .add_option("--keep-tensors", options->keep_tensors,
                  "Which ranks write their tensors: all, or the origin of the failure")
      ->check(CLI::IsMember({"all", "origin"}))
      ->capture_default_str();
  command
      .add_option_function<double>(
          "--max-trace-size",
          [options](double bytes) {
            require(bytes >= 1 && bytes < 0x1p63,
                    "--max-trace-size must be at least 1 byte, and below 8 EiB");
            options->max_trace_bytes = static_cast<int64_t>(bytes);
          },
          "A larger trace keeps tensors only around the birth (default: 4GB)")
      ->transform(as_size())
      ->type_name("SIZE");
  command.add_option("COMMAND", options->command, "The training command, after --")->required();
  command.positionals_at_end();
  command.footer(
      "Exit status: 4 if a step failed, 3 if the command succeeds unchecked, else its own.");
  return [options] {
    require(!options->path.empty(), "--output cannot be empty");
    require(options->from_step >= 0, "--from-step cannot be negative");
    require(options->keep_every.value_or(1) > 0, "--keep-every must be at least 1");
    take_verbatim(options->command);
    return conclude(record(*options));
  };
}

}  // namespace nanhunt
