// The options that several subcommands share.
#pragma once

#include "commands.h"
#include "report/json.h"
#include "report/text.h"
#include "session/session.h"
#include "trace/folder.h"

namespace nanhunt {

// Turns a size such as 1.5GB into its number of bytes.
CLI::Validator as_size();

class EngineOptions {
 public:
  void add_to(CLI::App& command);
  // Only the threads and the memory.
  void add_limits_to(CLI::App& command);
  Settings settings() const;

 private:
  std::string device_ = "cpu";
  std::string precision_ = "recorded";
  int threads_ = 0;
};

class OutputOptions {
 public:
  void add_to(CLI::App& command);
  // For a command whose -o means something else.
  void add_without_file(CLI::App& command);
  // For a command that gives findings, which have more formats.
  void add_for_findings(CLI::App& command);
  void add_for_diff(CLI::App& command);
  void add_for_history(CLI::App& command);
  // Refuses a bad --report, or a file that cannot be written, before any long work. `other` is a
  // file that the command writes besides.
  void check(const std::string& other = "") const;
  bool needs_profile() const;
  void be_verbose() { verbose_ = true; }
  const std::string& source_root() const { return source_root_; }

  // Gives the findings their fingerprints first.
  void write(Report report) const;
  void write(const HistoryReport& report) const;
  template <typename Result>
  void write(const Result& result) const {
    write([&](Terminal& out) { write_text(out, result); },
          [&](std::ostream& out) { write_json(out, result); });
  }
  void write(const std::function<void(Terminal&)>& as_text,
             const std::function<void(std::ostream&)>& as_json) const;

 private:
  struct Destination {
    std::string format;
    std::string path;  // Empty for standard output.
  };
  void add_source_root(CLI::App& command);
  std::vector<Destination> destinations() const;
  bool wants_color(const Destination& destination) const;
  void write_each(const std::function<void(const Destination&, std::ostream&)>& write_one) const;

  std::vector<std::string> formats_ = {"text", "json"};
  std::string source_root_;
  std::string format_ = "text";
  std::string path_;
  std::string color_ = "auto";
  std::vector<std::string> reports_;
  bool verbose_ = false;
};

// The one trace that an optional TRACE argument means.
std::string choose_trace(const std::string& argument);

// Refuses a file that cannot be written, or that is a trace, a run log or a checkpoint.
void require_writable(const std::string& path);

// Throws Error if there is no such cause.
CausePage page_for(std::string_view id);

int exit_status(Verdict verdict);

}  // namespace nanhunt
