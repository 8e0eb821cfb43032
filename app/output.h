// Where a subcommand's result goes, and in which formats.
#pragma once

#include <string>
#include <vector>

#include "commands.h"
#include "report/formats.h"

namespace nanhunt {

class OutputOptions {
 public:
  // Offers each format that can show such a result. `with_file` is false for a command whose -o
  // means something else.
  template <typename Result>
  void add_to(CLI::App& command, bool with_file = true) {
    for (const Format& format : all_formats()) {
      if (format.printer<Result>() != nullptr) {
        formats_.emplace_back(format.name);
      }
    }
    add_destinations(command, with_file);
  }
  void add_verbose(CLI::App& command);
  void add_source_root(CLI::App& command);

  // Refuses a bad --report, or a file that cannot be written, before any long work. `other` is a
  // file that the command writes besides.
  void check(const std::string& other = "") const;
  bool needs_profile() const;
  void be_verbose() { verbose_ = true; }
  SourceRoot sources() const { return SourceRoot(source_root_); }

  template <typename Result>
  void write(const Result& result) const {
    write_each([&](const Format& format, std::ostream& out, const ReportContext& context) {
      format.printer<Result>()(out, result, context);
    });
  }
  // Gives the findings their fingerprints and patches first, and returns the exit status.
  int write_findings(Report report) const;

 private:
  struct Destination {
    const Format* format;
    std::string path;  // Empty for standard output.
  };
  void add_destinations(CLI::App& command, bool with_file);
  std::vector<Destination> destinations() const;
  bool wants_color(const Destination& destination) const;
  void write_each(
      const std::function<void(const Format&, std::ostream&, const ReportContext&)>& print) const;

  std::vector<std::string> formats_;
  std::string source_root_;
  std::string format_ = "text";
  std::string path_;
  std::string color_ = "auto";
  std::vector<std::string> reports_;
  bool verbose_ = false;
};

int exit_status(Verdict verdict);

}  // namespace nanhunt
