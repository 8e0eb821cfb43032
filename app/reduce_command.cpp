#include <filesystem>

#include "inspect/inspect.h"
#include "options.h"
#include "reduce/reduce.h"
#include "tensor/error.h"
#include "trace/file_kind.h"
#include "trace/write.h"

namespace nanhunt {

Action set_up_reduce(CLI::App& command) {
  struct Options {
    std::string trace;
    std::string target;
    bool strip = false;
    bool whole = false;
    EngineOptions engine;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("TRACE", options->trace, "A trace, or a folder of them");
  command.add_option("-o,--output", options->target, "The trace to write: .h5, or .json for text")
      ->type_name("FILE")
      ->required();
  command.add_flag("--strip", options->strip, "Drop source text, paths and the host's name");
  command.add_flag("--whole", options->whole, "Cut nothing; only convert or strip");
  options->engine.add_to(command);
  options->output.add_without_file(command);

  return [options] {
    const std::string path = choose_trace(options->trace);
    require_trace_suffix(options->target);
    std::error_code ignored;
    require(!std::filesystem::equivalent(path, options->target, ignored), options->target,
            " is the trace; it will not be overwritten");
    if (!is_reduced_trace(options->target)) {
      require_writable(options->target);
    }
    options->output.check(options->target);
    Session session(path, options->engine.settings());

    Reduction reduction;
    Trace reduced = options->whole ? session.trace() : reduce_step(session, reduction);
    reduced.summary.reduced = reduced.summary.reduced || !options->whole;
    if (options->strip) {
      strip(reduced);
    }
    write_trace(reduced, options->target);
    reduced.path = options->target;
    reduction.before = overview_of(session.trace());
    reduction.after = overview_of(reduced);
    reduction.bytes_before = static_cast<int64_t>(std::filesystem::file_size(path));
    reduction.bytes_after = static_cast<int64_t>(std::filesystem::file_size(options->target));
    options->output.write(reduction);
    return kClean;
  };
}

}  // namespace nanhunt
