#include "options.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>

#include "causes/causes.h"
#include "progress.h"
#include "report/diff.h"
#include "report/fingerprint.h"
#include "report/formats.h"
#include "report/patch.h"
#include "tensor/error.h"
#include "tensor/paging.h"
#include "trace/file_kind.h"

namespace nanhunt {

namespace {

void limit_memory(double bytes) {
  require(bytes >= 64e6 && bytes < 0x1p63, "--max-memory must be at least 64MB, and below 8 EiB");
  limit_resident_memory(static_cast<int64_t>(bytes));
}

int64_t terminal_columns() {
  constexpr int64_t kUsualColumns = 100;
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    return size.ws_col;
  }
  const char* columns = std::getenv("COLUMNS");
  return columns == nullptr ? kUsualColumns : std::strtol(columns, nullptr, 10);
}

}  // namespace

// CLI11's own AsSizeValue takes only whole numbers.
CLI::Validator as_size() {
  std::map<std::string, double> units = {{"b", 1}};
  double decimal = 1;
  double binary = 1;
  for (const std::string prefix : {"k", "m", "g", "t", "p"}) {
    units[prefix] = units[prefix + "b"] = decimal *= 1000;
    units[prefix + "i"] = units[prefix + "ib"] = binary *= 1024;
  }
  return CLI::AsNumberWithUnit(units).description("");
}

void EngineOptions::add_to(CLI::App& command) {
  command.add_option("--device", device_, "Where to replay (default: cpu)")
      ->type_name("cpu|cuda[:N]");
  command.add_option("--precision", precision_, "Replay narrower floats in this type")
      ->check(CLI::IsMember({"recorded", "float32", "float64"}));
  add_limits_to(command);
}

void EngineOptions::add_limits_to(CLI::App& command) {
  command.add_option("--threads", threads_, "Threads to use (default: one for each core)")
      ->check(CLI::Range(1, 1024));
  command
      .add_option_function<double>("--max-memory", limit_memory,
                                   "Stay within this much memory, as in 1.5GB, by spilling to disk")
      ->transform(as_size())
      ->type_name("SIZE");
}

Settings EngineOptions::settings() const {
  Settings settings;
  settings.device = device_;
  settings.threads = threads_;
  if (precision_ != "recorded") {
    settings.precision = parse_dtype(precision_);
  }
  if (isatty(STDERR_FILENO) != 0) {
    settings.on_progress = show_progress;
  }
  return settings;
}

void OutputOptions::add_to(CLI::App& command) {
  command.add_option("-o,--output", path_, "Write to this file instead of standard output")
      ->type_name("FILE");
  add_without_file(command);
}

void OutputOptions::add_without_file(CLI::App& command) {
  command.add_option("--format", format_, "Output format (default: text)")
      ->check(CLI::IsMember(formats_));
  command.add_option("--report", reports_, "Also write this format to this file; repeatable")
      ->type_name("FORMAT=FILE")
      ->allow_extra_args(false);
  command.add_option("--color", color_, "Use colour (default: auto)")
      ->check(CLI::IsMember({"auto", "always", "never"}));
}

void OutputOptions::add_for_findings(CLI::App& command) {
  for (const FindingFormat& format : finding_formats()) {
    formats_.emplace_back(format.name);
  }
  add_to(command);
  command.add_flag("-v,--verbose", verbose_, "Give all that is known of a finding in the text");
  add_source_root(command);
}

void OutputOptions::add_for_diff(CLI::App& command) {
  for (const FindingFormat& format : finding_formats()) {
    if (format.write != write_patch) {
      formats_.emplace_back(format.name);
    }
  }
  add_to(command);
  add_source_root(command);
}

void OutputOptions::add_source_root(CLI::App& command) {
  command
      .add_option("--source-root", source_root_,
                  "Give paths relative to this folder (default: the repository)")
      ->check(CLI::ExistingDirectory.description(""))
      ->type_name("DIR");
}

void OutputOptions::add_for_history(CLI::App& command) {
  formats_.emplace_back("html");
  add_to(command);
}

std::vector<OutputOptions::Destination> OutputOptions::destinations() const {
  std::vector<Destination> all = {{format_, path_ == "-" ? "" : path_}};
  for (const std::string& report : reports_) {
    const size_t split = report.find('=');
    require(split != std::string::npos && split + 1 < report.size(),
            "--report takes FORMAT=FILE, not '", report, "'");
    const std::string path = report.substr(split + 1);
    all.push_back({report.substr(0, split), path == "-" ? "" : path});
    require(std::ranges::count(formats_, all.back().format) > 0, "--report has no format '",
            all.back().format, "'");
  }
  return all;
}

void OutputOptions::check(const std::string& other) const {
  std::set<std::filesystem::path> taken;
  if (!other.empty()) {
    taken.insert(std::filesystem::absolute(other).lexically_normal());
  }
  for (const auto& [format, path] : destinations()) {
    if (!path.empty()) {
      require_writable(path);
      const bool is_new = taken.insert(std::filesystem::absolute(path).lexically_normal()).second;
      require(is_new || path.starts_with("/dev/"), "two outputs cannot both go to ", path);
    }
  }
}

bool OutputOptions::needs_profile() const {
  return std::ranges::count(destinations(), "html", &Destination::format) > 0;
}

bool OutputOptions::wants_color(const Destination& destination) const {
  if (color_ != "auto") {
    return color_ == "always";
  }
  const char* no_color = std::getenv("NO_COLOR");
  const char* term = std::getenv("TERM");
  return destination.path.empty() && isatty(STDOUT_FILENO) != 0 &&
         (no_color == nullptr || *no_color == '\0') &&
         (term == nullptr || std::string_view(term) != "dumb");
}

void OutputOptions::write_each(
    const std::function<void(const Destination&, std::ostream&)>& write_one) const {
  clear_progress();
  check();
  for (const Destination& destination : destinations()) {
    std::ofstream file;
    if (!destination.path.empty()) {
      file.open(destination.path);
    }
    std::ostream& out = destination.path.empty() ? std::cout : file;
    write_one(destination, out);
    if (!out.flush()) {
      fail(destination.path.empty() ? "standard output" : destination.path,
           " cannot be written: ", std::strerror(errno));
    }
  }
}

void OutputOptions::write(const std::function<void(Terminal&)>& as_text,
                          const std::function<void(std::ostream&)>& as_json) const {
  write_each([&](const Destination& destination, std::ostream& out) {
    if (destination.format == "json") {
      as_json(out);
    } else {
      Terminal terminal(out, wants_color(destination));
      as_text(terminal);
    }
  });
}

void OutputOptions::write(Report report) const {
  add_fingerprints(report);
  const ReportContext context{NANHUNT_VERSION, SourceRoot(source_root_),
                              report.diff ? page_for_difference : page_for};
  add_patches(report, context.sources);
  write_each([&](const Destination& destination, std::ostream& out) {
    const auto format =
        std::ranges::find(finding_formats(), destination.format, &FindingFormat::name);
    Terminal terminal(out, wants_color(destination));
    if (format != finding_formats().end()) {
      format->write(out, report, context);
    } else if (destination.format == "json") {
      write_json(out, report);
    } else {
      write_text(terminal, report, verbose_ ? Verbosity::Verbose : Verbosity::Brief);
    }
  });
}

void OutputOptions::write(const HistoryReport& report) const {
  write_each([&](const Destination& destination, std::ostream& out) {
    Terminal terminal(out, wants_color(destination));
    if (destination.format == "html") {
      write_html(out, report, NANHUNT_VERSION);
    } else if (destination.format == "json") {
      write_json(out, report);
    } else {
      write_text(terminal, report, terminal_columns());
    }
  });
}

std::string choose_trace(const std::string& argument) {
  std::error_code ignored;
  if (!argument.empty() && !std::filesystem::is_directory(argument, ignored)) {
    return argument;
  }
  const std::vector<std::string> paths(argument.empty() ? 0 : 1, argument);
  return most_telling(find_runs(paths, false)).path;
}

void require_writable(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  require(!is_trace_or_log(path), path, " is a trace or a run log; it will not be overwritten");
  const bool has_content = fs::is_regular_file(path, ignored) && !fs::is_empty(path, ignored);
  require(!has_content || !is_checkpoint(kind_of(path)), path,
          " is a checkpoint; it will not be overwritten");
  require(!fs::is_directory(path, ignored), path, " cannot be written: it is a folder");
  const fs::path target =
      fs::exists(path, ignored) ? fs::path(path) : fs::absolute(path).parent_path();
  if (access(target.c_str(), W_OK) != 0) {
    fail(path, " cannot be written: ", std::strerror(errno));
  }
}

// A page's first line is its title, and its third says what happened.
CausePage page_for(std::string_view id) {
  CausePage page{std::string(id), "", std::string(page_of(id))};
  require(!page.text.empty(), "there is no cause '", id, "'; `nanhunt explain` lists them");
  std::istringstream lines(page.text);
  for (int line = 0; line < 3; ++line) {
    std::getline(lines, page.summary);
  }
  return page;
}

int exit_status(Verdict verdict) {
  if (verdict == Verdict::Clean) {
    return kClean;
  }
  return verdict == Verdict::Found ? kFound : kInconclusive;
}

}  // namespace nanhunt
