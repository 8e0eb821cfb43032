#include "bisect/bisect.h"
#include "options.h"

namespace nanhunt {

Action set_up_bisect(CLI::App& command) {
  struct Options {
    std::vector<std::string> paths;
    std::string compare;
    bool no_replay = false;
    bool allow_empty = false;
    EngineOptions engine;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("TRACE", options->paths, "Traces, run logs, or folders of them");
  command.add_flag("--no-replay", options->no_replay,
                   "Answer at once from the recorded counts and pins, without proofs");
  command.add_flag("--allow-empty", options->allow_empty,
                   "Exit 0 if there is no trace and no run log");
  command.add_option("--compare", options->compare, "Ask this device for a second opinion")
      ->type_name("DEVICE")
      ->excludes("--no-replay");
  options->engine.add_to(command);
  options->output.add_to<Report>(command);
  options->output.add_verbose(command);
  options->output.add_source_root(command);

  return [options] {
    const Runs runs = find_runs(options->paths, options->allow_empty);
    options->output.check();
    Settings settings = options->engine.settings();
    settings.second_device = options->compare;
    if (!options->compare.empty()) {
      options->output.be_verbose();  // The second opinion is among the notes.
    }
    settings.replay = !options->no_replay;
    settings.profile = options->output.needs_profile();
    return options->output.write_findings(bisect_runs(runs, settings));
  };
}

}  // namespace nanhunt
