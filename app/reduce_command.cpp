

#include "options.h"
#include "reduce/reduce.h"

namespace nanhunt {

Action set_up_reduce(CLI::App& command) {
  struct Options {
    std::string trace;
    ReduceOptions reduce;
    EngineOptions engine;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("TRACE", options->trace, "A trace, or a folder of them");
  command
      .add_option("-o,--output", options->reduce.target,
                  "The trace to write: .h5, or .json for text")
      ->type_name("FILE")
      ->required();
  command.add_flag("--strip", options->reduce.strip, "Drop source text, paths and the host's name");
  command.add_flag("--whole", options->reduce.whole, "Cut nothing; only convert or strip");
  options->engine.add_to(command);
  options->output.add_to<Listing>(command, false);

  return [options] {
    const std::string path = choose_trace(options->trace);
    check_target(path, options->reduce.target);
    options->output.check(options->reduce.target);
    Session session(path, options->engine.settings());
    options->output.write<Listing>(reduce_to_file(session, options->reduce));
    return kClean;
  };
}

}  // namespace nanhunt
