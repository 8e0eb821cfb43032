#include "diff/diff.h"
#include "options.h"

namespace nanhunt {

Action set_up_diff(CLI::App& command) {
  struct Options {
    Both<std::string> paths;
    EngineOptions engine;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("A", options->paths[kA], "A trace, or a folder of kept steps")->required();
  command.add_option("B", options->paths[kB], "The same of the other run")->required();
  command.footer("Exit status: 0 same or rounding, 1 different, 2 unusable input, 3 inconclusive.");
  options->engine.add_limits_to(command);
  options->output.add_to<RunDiff>(command);
  options->output.add_source_root(command);

  return [options] {
    options->output.check();
    Settings settings = options->engine.settings();
    settings.profile = options->output.needs_profile();
    const RunDiff diff = diff_runs(options->paths, settings);
    options->output.write(diff);
    return exit_status(as_verdict(diff.verdict));
  };
}

}  // namespace nanhunt
