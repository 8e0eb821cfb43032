#include "output.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <set>

#include "causes/pages.h"
#include "progress.h"
#include "report/fingerprint.h"
#include "report/patch.h"
#include "session/paths.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

int64_t terminal_columns() {
  constexpr int64_t kUsualColumns = 100;
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
    return size.ws_col;
  }
  const char* columns = std::getenv("COLUMNS");
  return columns == nullptr ? kUsualColumns : std::strtol(columns, nullptr, 10);
}

const Format* format_named(const std::string& name) {
  return &*std::ranges::find(all_formats(), name, &Format::name);
}

}  // namespace

void OutputOptions::add_destinations(CLI::App& command, bool with_file) {
  if (with_file) {
    command.add_option("-o,--output", path_, "Write to this file instead of standard output")
        ->type_name("FILE");
  }
  command.add_option("--format", format_, "Output format (default: text)")
      ->check(CLI::IsMember(formats_));
  command.add_option("--report", reports_, "Also write this format to this file; repeatable")
      ->type_name("FORMAT=FILE")
      ->allow_extra_args(false);
  command.add_option("--color", color_, "Use colour (default: auto)")
      ->check(CLI::IsMember({"auto", "always", "never"}));
}

void OutputOptions::add_verbose(CLI::App& command) {
  command.add_flag("-v,--verbose", verbose_, "Give all that is known of a finding in the text");
}

void OutputOptions::add_source_root(CLI::App& command) {
  command
      .add_option("--source-root", source_root_,
                  "Give paths relative to this folder (default: the repository)")
      ->check(CLI::ExistingDirectory.description(""))
      ->type_name("DIR");
}

std::vector<OutputOptions::Destination> OutputOptions::destinations() const {
  std::vector<Destination> all = {{format_named(format_), path_ == "-" ? "" : path_}};
  for (const std::string& report : reports_) {
    const size_t split = report.find('=');
    require(split != std::string::npos && split + 1 < report.size(),
            "--report takes FORMAT=FILE, not '", report, "'");
    const std::string path = report.substr(split + 1);
    const std::string name = report.substr(0, split);
    require(std::ranges::count(formats_, name) > 0, "--report has no format '", name, "'");
    all.push_back({format_named(name), path == "-" ? "" : path});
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
  return std::ranges::any_of(destinations(),
                             [](const Destination& each) { return each.format->needs_profile; });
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
    const std::function<void(const Format&, std::ostream&, const ReportContext&)>& print) const {
  clear_progress();
  check();
  ReportContext context{.version = NANHUNT_VERSION,
                        .sources = sources(),
                        .page_for = page_for,
                        .verbosity = verbose_ ? Verbosity::Verbose : Verbosity::Brief,
                        .columns = terminal_columns()};
  for (const Destination& destination : destinations()) {
    std::ofstream file;
    if (!destination.path.empty()) {
      file.open(destination.path);
    }
    std::ostream& out = destination.path.empty() ? std::cout : file;
    context.color = wants_color(destination);
    print(*destination.format, out, context);
    if (!out.flush()) {
      fail(destination.path.empty() ? "standard output" : destination.path,
           " cannot be written: ", std::strerror(errno));
    }
  }
}

int OutputOptions::write_findings(Report report) const {
  add_fingerprints(report);
  add_patches(report, sources());
  write(report);
  return exit_status(report.verdict);
}

int exit_status(Verdict verdict) {
  if (verdict == Verdict::Clean) {
    return kClean;
  }
  return verdict == Verdict::Found ? kFound : kInconclusive;
}

}  // namespace nanhunt
