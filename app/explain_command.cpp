#include "causes/pages.h"
#include "output.h"

namespace nanhunt {

Action set_up_explain(CLI::App& command) {
  struct Options {
    std::string cause;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("CAUSE", options->cause, "A cause's id; without one, the list");
  options->output.add_to<Listing>(command);

  return [options] {
    options->output.write<Listing>(explain_causes(options->cause));
    return kClean;
  };
}

}  // namespace nanhunt
