#include "audit/audit.h"
#include "options.h"
#include "report/baseline.h"
#include "report/fingerprint.h"
#include "tensor/error.h"

namespace nanhunt {

Action set_up_audit(CLI::App& command) {
  struct Options {
    std::vector<std::string> paths;
    std::string baseline;
    bool update_baseline = false;
    bool allow_empty = false;
    EngineOptions engine;
    OutputOptions output;
  };
  auto options = std::make_shared<Options>();
  command.add_option("TRACE", options->paths, "Traces of healthy steps, or folders of them");
  command.add_option("--baseline", options->baseline, "Accept the traps that this file lists")
      ->type_name("FILE");
  command.add_flag("--update-baseline", options->update_baseline,
                   "First write all the traps found to the baseline");
  command.add_flag("--allow-empty", options->allow_empty, "Exit 0 if there is no trace");
  options->engine.add_to(command);
  options->output.add_to<Report>(command);
  options->output.add_verbose(command);
  options->output.add_source_root(command);

  return [options] {
    const std::string& baseline = options->baseline;
    const Runs runs = find_runs(options->paths, options->allow_empty);
    options->output.check();
    std::set<std::string> known;
    if (options->update_baseline) {
      require(!baseline.empty(), "--update-baseline needs --baseline FILE");
      require_writable(baseline);
    } else if (!baseline.empty()) {
      known = read_baseline(baseline);
    }

    Settings settings = options->engine.settings();
    settings.profile = options->output.needs_profile();
    Report report = audit_runs(runs, settings);
    add_fingerprints(report);
    // No baseline excuses a step that has failed.
    if (report.command == Command::Audit) {
      require(!report.trace.empty() || !options->update_baseline,
              "there is no trace to make a baseline from");
      require(!report.trace.empty() || options->allow_empty,
              "the run kept no healthy step to audit; record it with --keep-every");
      if (options->update_baseline) {
        write_baseline(baseline, report, options->output.sources());
        known = read_baseline(baseline);
      }
      accept_known(known, report);
    }
    return options->output.write_findings(std::move(report));
  };
}

}  // namespace nanhunt
