#include "trace/run_log.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>

#include "trace/graph_reading.h"
#include "trace/json_fields.h"

namespace nanhunt {
namespace {

// docs/limits.md lists these.
constexpr int64_t kLargestLog = int64_t{64} << 20;
constexpr size_t kLongestLine = size_t{1} << 20;
constexpr size_t kMostOpenEntries = 100'000;
constexpr size_t kMostWatchers = 1'000'000;

constexpr size_t kMostBadSteps = 100;
constexpr size_t kMostFrameworks = 8;
constexpr size_t kLongestName = 200;
constexpr size_t kLongestMessage = 500;
constexpr int64_t kLargestCount = int64_t{1} << 44;

// Further lines may be a traceback, with source lines that no report should hold.
std::string first_line(std::string text, size_t longest) {
  const size_t end = std::min(text.find_first_of("\r\n"), text.size());
  if (end <= longest) {
    return text.substr(0, end);
  }
  while (longest > 0 && (text[longest] & 0xC0) == 0x80) {
    --longest;
  }
  return text.substr(0, longest) + "...";
}

std::string name_of(const Fields& fields, const char* key) {
  std::string name = fields.optional_text(key);
  require(name.size() <= kLongestName, "'", key, "' is longer than ", kLongestName, " bytes");
  return name;
}

std::string id_of(const Fields& fields) {
  return fields.at("id").is_string() ? name_of(fields, "id") : cat(fields.integer("id"));
}

int64_t count_of(const Fields& fields, const char* key) {
  const int64_t count = fields.integer(key, 0);
  require(count >= 0 && count <= kLargestCount, "'", key, "' cannot be ", fields.integer(key, 0));
  return count;
}

BadStep bad_step_of(const Fields& fields) {
  return {fields.integer("step"), first_line(fields.optional_text("message"), kLongestMessage)};
}

// Each rank may log the same step.
void add_once(std::vector<BadStep>& list, BadStep entry) {
  if (list.size() < kMostBadSteps && std::ranges::count(list, entry.step, &BadStep::step) == 0) {
    list.push_back(std::move(entry));
  }
}

}  // namespace

RunLogReader::RunLogReader(const std::string& path) {
  log_.path = path;
  const std::string stem = std::filesystem::path(path).stem().string();
  log_.run = stem.starts_with("run-") ? stem.substr(4) : stem;
}

// A program may empty its output folder while it runs. The log then begins anew.
void RunLogReader::open_if_new() {
  struct stat status {};
  if (stat(log_.path.c_str(), &status) != 0) {
    require(file_ >= 0, "cannot be read: ", std::strerror(errno));
  } else if (file_ < 0 || status.st_ino != inode_) {
    require(S_ISREG(status.st_mode), "is not a regular file");
    require(status.st_size <= kLargestLog, "is larger than ", kLargestLog >> 20, " MiB");
    Descriptor opened(open(log_.path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    require(opened >= 0, "cannot be read: ", std::strerror(errno));
    read_to_end();
    file_ = std::move(opened);
    inode_ = status.st_ino;
  }
}

void RunLogReader::read_to_end() {
  std::array<char, size_t{1} << 16> buffer{};
  while (file_ >= 0) {
    const ssize_t count = read(file_, buffer.data(), buffer.size());
    require(count >= 0, "cannot be read: ", std::strerror(errno));
    if (count == 0) {
      return;
    }
    bytes_ += count;
    require(bytes_ <= kLargestLog, "is larger than ", kLargestLog >> 20, " MiB");
    for (std::string_view rest(buffer.data(), count); !rest.empty();) {
      const size_t end = std::min(rest.find('\n'), rest.size());
      unfinished_ += rest.substr(0, end);
      require(unfinished_.size() <= kLongestLine, "is damaged: line ", lines_ + 1,
              " is longer than ", kLongestLine >> 20, " MiB");
      if (end == rest.size()) {
        break;
      }
      take_line(unfinished_);
      unfinished_.clear();
      rest.remove_prefix(end + 1);
    }
  }
}

void RunLogReader::read_new_lines() {
  if (!log_.damage.empty()) {
    return;
  }
  try {
    open_if_new();
    read_to_end();
  } catch (const Error& error) {
    log_.damage = cat("the run log ", log_.path, " ", error.what());
  }
}

void RunLogReader::take_line(std::string_view line) {
  ++lines_;
  if (line.find_first_not_of("\xEF\xBB\xBF \t\r") == std::string_view::npos) {
    return;
  }
  try {
    const Json json = parse_json(line);
    const Fields fields(json, "it");
    take_event(fields.text("event"), fields);
  } catch (const NewerFormat&) {
    throw;
  } catch (const Error& error) {
    fail("is damaged: in line ", lines_, ", ", error.what());
  }
}

void RunLogReader::take_event(const std::string& event, const Fields& fields) {
  static const std::set<std::string> known = {
      "start", "watch",     "step",    "history", "norms", "undecided", "handled", "warning",
      "spike", "dismissed", "failure", "stop",    "blind", "end",       "exit",    "join"};
  if (!known.contains(event)) {
    return;
  }
  if (event == "start") {
    take_start(fields);
  }
  Process& process = processes_[name_of(fields, "process")];
  require(processes_.size() <= kMostOpenEntries, "it has over ", kMostOpenEntries, " processes");
  process.rank = fields.has("rank") ? fields.integer("rank") : process.rank;
  process.checked = std::max(process.checked, count_of(fields, "checked"));
  const std::string framework = name_of(fields, "framework");

  if (event == "step") {
    if (fields.flag("trains") && process.trains_with.size() < kMostFrameworks) {
      process.trains_with.insert(framework);
    }
  } else if (event == "blind") {
    auto& reasons = process.blind_by_framework;
    reasons.emplace(reasons.size() < kMostFrameworks ? framework : "",
                    first_line(fields.text("reason"), kLongestMessage));
  } else if (event == "join") {
    log_.run = name_of(fields, "run");
  } else if (event == "stop") {
    log_.stopping = log_.stopping.value_or(fields.index("pid"));
  } else if (event == "end") {
    process.ended = true;
    process.handled = std::max(process.handled, count_of(fields, "handled"));
    process.warnings = std::max(process.warnings, count_of(fields, "warnings"));
  } else if (event == "exit") {
    process.ended = true;
    if (fields.has("signal")) {
      log_.how_it_ended = cat("signal ", fields.integer("signal"), " ended it");
    } else if (const int64_t status = fields.integer("status", 0); status != 0) {
      log_.how_it_ended = cat("it exited with status ", status);
    }
  } else if (event != "start") {
    take_bad_step(event, fields, process);
    take_history(event, fields, process);
  }
}

LoggedWatcher& RunLogReader::watcher_of(const Fields& fields, Process& process) {
  const auto [entry, is_new] =
      process.watchers.emplace(fields.integer("watcher", 0), log_.watchers.size());
  if (is_new) {
    require(log_.watchers.size() < kMostWatchers, "it has over ", kMostWatchers, " watchers");
    log_.watchers.emplace_back().process = name_of(fields, "process");
  }
  return log_.watchers[entry->second];
}

void RunLogReader::take_history(const std::string& event, const Fields& fields, Process& process) {
  if (event == "dismissed" || event == "undecided") {
    return;
  }
  LoggedWatcher& watcher = watcher_of(fields, process);
  if (event == "watch") {
    watcher.name = first_line(fields.optional_text("name"), kLongestName);
    watcher.framework = name_of(fields, "framework");
  } else if (event == "history") {
    add_history(fields, watcher);
  } else if (event == "norms") {
    add_norms(fields, watcher);
  } else {
    const BadStep bad = bad_step_of(fields);
    watcher.events.push_back({event, bad.step, bad.message, std::nullopt});
    if (fields.has("since")) {
      watcher.events.back().since = fields.integer("since");
    }
  }
}

void RunLogReader::take_start(const Fields& fields) {
  const int64_t format = fields.integer("format");
  if (format > kRunLogFormat) {
    throw NewerFormat(cat("has format version ", format, ", newer than the version ", kRunLogFormat,
                          " that this nanhunt reads; upgrade nanhunt"));
  }
  require(format >= 1, "there is no format ", format);
  const double started = as_number(fields.at("started"), "started");
  require(std::isfinite(started), "'started' must be finite");
  if (!log_.started) {
    log_.started = started;
    log_.run = fields.has("run") ? name_of(fields, "run") : log_.run;
  }
}

void RunLogReader::take_bad_step(const std::string& event, const Fields& fields, Process& process) {
  if (event == "undecided") {
    undecided_[{name_of(fields, "process"), id_of(fields)}] = bad_step_of(fields);
    require(undecided_.size() <= kMostOpenEntries, "it has over ", kMostOpenEntries,
            " undecided steps");
    return;
  }
  if (fields.has("id")) {
    undecided_.erase({name_of(fields, "process"), id_of(fields)});
  }
  if (event == "failure") {
    add_once(log_.failures, bad_step_of(fields));
  } else if (event == "handled") {
    ++process.handled;
    add_once(log_.handled, bad_step_of(fields));
  } else if (event == "warning") {
    ++process.warnings;
    add_once(log_.warnings, bad_step_of(fields));
  } else if (event == "spike" && !fields.flag("quiet")) {
    add_once(log_.spikes, bad_step_of(fields));
  }
}

// A writer that is killed leaves part of a line, and an editor may drop the last line end.
void RunLogReader::take_unfinished_line() {
  const size_t start = unfinished_.find_first_not_of("\xEF\xBB\xBF \t\r");
  if (start == std::string::npos) {
    return;
  }
  const bool is_part = unfinished_[start] == '{' && !Json::accept(unfinished_) &&
                       std::ranges::none_of(unfinished_, [](unsigned char byte) {
                         return byte != '\0' && byte != '\t' && byte != '\r' && byte < ' ';
                       });
  // After a power cut, the end of a file may read as zeros.
  const bool is_hole = lines_ > 0 && unfinished_.find_first_not_of('\0') == std::string::npos;
  if (!is_part && !is_hole) {
    take_line(unfinished_);
    return;
  }
  log_.complete = false;
  const std::string_view head = std::string_view(unfinished_).substr(0, 32);
  for (const char* event : {"\"fail", "\"undecided", "\"blind"}) {
    if (head.find(event) != std::string_view::npos) {
      log_.why_blind = "the run log is cut short in a line about a bad or unchecked step";
    }
  }
}

// The ranks of a job run the same steps, so they count once. Other processes add up.
int64_t RunLogReader::total(int64_t Process::*count) const {
  int64_t of_ranks = 0;
  int64_t of_others = 0;
  for (const auto& [name, process] : processes_) {
    if (process.rank) {
      of_ranks = std::max(of_ranks, process.*count);
    } else {
      of_others += process.*count;
    }
  }
  return of_ranks + of_others;
}

RunLog RunLogReader::finish() {
  read_new_lines();
  try {
    if (log_.damage.empty()) {
      take_unfinished_line();
    }
  } catch (const Error& error) {
    log_.damage = cat("the run log ", log_.path, " ", error.what());
  }
  RunLog log = log_;
  log.checked = total(&Process::checked);
  log.handled_total = total(&Process::handled);
  log.warning_total = total(&Process::warnings);

  for (LoggedWatcher& watcher : log.watchers) {
    watcher.rank = processes_.at(watcher.process).rank;
    std::ranges::for_each(watcher.curves, sort_by_step);
  }

  std::multimap<int64_t, const BadStep*> never_settled;
  for (const auto& [key, entry] : undecided_) {
    never_settled.emplace(entry.step, &entry);
  }
  for (const auto& [step, entry] : never_settled) {
    // Damage may hide the line that settles it.
    if (log.damage.empty()) {
      add_once(log.failures, *entry);
    }
  }
  for (const auto& [name, process] : processes_) {
    log.complete = log.complete && process.ended;
    for (const auto& [framework, reason] : process.blind_by_framework) {
      // Frameworks import each other. Losing sight of one that the process does not train with
      // hides no failure.
      const bool matters = framework.empty() || process.trains_with.empty() ||
                           process.trains_with.contains(framework);
      if (matters && log.why_blind.empty()) {
        log.why_blind = reason.empty() ? "nanhunt lost sight of the training" : reason;
      }
    }
  }
  if (log.why_blind.empty() && log.checked == 0) {
    log.why_blind = "the program ran no step that nanhunt could check" +
                    (log.how_it_ended.empty() ? "" : " before " + log.how_it_ended);
    log.never_began = !log.how_it_ended.empty() && log.failures.empty() && log.damage.empty();
  }
  return log;
}

RunLog read_run_log(const std::string& path) {
  return RunLogReader(path).finish();
}

}  // namespace nanhunt
