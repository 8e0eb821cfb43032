// The subcommands. Each file parses its arguments, calls the library and prints.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>

#include "tensor/exit_status.h"

namespace nanhunt {

// Adds the options to the subcommand, and gives what to run once they are parsed.
using Action = std::function<int()>;

Action set_up_record(CLI::App& command);
Action set_up_replay(CLI::App& command);
Action set_up_bisect(CLI::App& command);
Action set_up_show(CLI::App& command);
Action set_up_history(CLI::App& command);
Action set_up_diff(CLI::App& command);
Action set_up_reduce(CLI::App& command);
Action set_up_audit(CLI::App& command);
Action set_up_explain(CLI::App& command);
Action set_up_doctor(CLI::App& command);

}  // namespace nanhunt
