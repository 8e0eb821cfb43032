#include "history/history.h"
#include "options.h"

namespace nanhunt {

Action set_up_history(CLI::App& command) {
  struct Options {
    std::string path;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("DIR", options->path, "A folder of traces, a run log or a trace");
  options->output.add_to<HistoryReport>(command);

  return [options] {
    options->output.write(read_history(options->path));
    return kClean;
  };
}

}  // namespace nanhunt
