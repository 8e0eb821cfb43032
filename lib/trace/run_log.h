// Reading a run log. docs/run-log.md describes the format.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "trace/descriptor.h"
#include "trace/logged_history.h"

namespace nanhunt {

inline constexpr int kRunLogFormat = 1;

struct BadStep {
  int64_t step = 0;
  std::string message;
};

// What a log says about its run. The lists hold the first entries only.
struct RunLog {
  std::string path;
  std::string run;
  std::optional<double> started;
  int64_t checked = 0;
  bool complete = true;      // Every process has ended in an orderly way.
  bool never_began = false;  // The command failed, for a reason of its own, before its first step.

  std::vector<BadStep> failures;  // In the order in which they were noticed.
  std::vector<BadStep> handled;
  std::vector<BadStep> warnings;
  std::vector<BadStep> spikes;
  int64_t handled_total = 0;
  int64_t warning_total = 0;

  std::string why_blind;        // Empty unless a failure could have gone unseen.
  std::optional<int> stopping;  // The first process that is ending because of its failure.
  std::string damage;           // Why the rest could not be read, as a whole sentence.

  std::vector<LoggedWatcher> watchers;  // In the order in which they began.
  std::string how_it_ended;             // As in "signal 9 ended it", unless it ended well.
};

// Follows a log as it grows.
class RunLogReader {
 public:
  explicit RunLogReader(const std::string& path);

  // Reads the complete lines that were added since the last call. Never throws: see RunLog::damage.
  void read_new_lines();
  std::optional<int> stopping() const { return log_.stopping; }
  // Reads the rest and sums the run up, assuming that the log has ended.
  RunLog finish();

 private:
  struct Process {
    int64_t checked = 0;
    int64_t handled = 0;
    int64_t warnings = 0;
    std::optional<int64_t> rank;
    bool ended = false;
    std::map<int64_t, size_t> watchers;  // From watcher number to index in RunLog::watchers.
    std::set<std::string> trains_with;
    std::map<std::string, std::string> blind_by_framework;
  };

  void open_if_new();
  void read_to_end();
  void take_line(std::string_view line);
  void take_event(const std::string& event, const Fields& fields);
  void take_start(const Fields& fields);
  void take_bad_step(const std::string& event, const Fields& fields, Process& process);
  void take_history(const std::string& event, const Fields& fields, Process& process);
  LoggedWatcher& watcher_of(const Fields& fields, Process& process);
  void take_unfinished_line();
  int64_t total(int64_t Process::*count) const;

  RunLog log_;
  Descriptor file_;
  uint64_t inode_ = 0;
  int64_t bytes_ = 0;
  int64_t lines_ = 0;
  std::string unfinished_;
  std::map<std::string, Process> processes_;
  std::map<std::pair<std::string, std::string>, BadStep> undecided_;  // By process and id.
};

RunLog read_run_log(const std::string& path);

}  // namespace nanhunt
