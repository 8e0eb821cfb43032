#include "inspect/replay_job.h"
#include "options.h"

namespace nanhunt {

Action set_up_replay(CLI::App& command) {
  struct Options {
    std::string trace;
    std::string save;
    std::string compare;
    EngineOptions engine;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("TRACE", options->trace, "A trace, or a folder of them");
  command.add_option("--save", options->save, "Write each output as DIR/<name>.npy")
      ->type_name("DIR");
  command.add_option("--compare", options->compare, "Also run each op here, and list differences")
      ->type_name("DEVICE");
  options->engine.add_to(command);
  options->output.add_to<Listing>(command);

  return [options] {
    const std::string path = choose_trace(options->trace);
    options->output.check();
    Settings settings = options->engine.settings();
    settings.second_device = options->compare;
    Session session(path, settings);
    const ReplayReport report = replay_step(session, options->save);
    options->output.write<Listing>(report);
    return exit_status(report.verdict);
  };
}

}  // namespace nanhunt
