#include "history/history.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "finding/wording.h"
#include "history/moves.h"
#include "trace/read.h"

namespace nanhunt {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLeadUpSteps = 32;
constexpr size_t kMostEventsOfAKind = 200;

// One watcher as each rank ran it, the lowest first.
using Ranks = std::vector<const LoggedWatcher*>;

int64_t bounded(int64_t step) {
  return std::clamp(step, -kLargestStep, kLargestStep);
}

// The ranks of a job start the same watchers in the same order.
std::vector<Ranks> group_ranks(const std::vector<RunLog>& logs) {
  std::vector<Ranks> groups;
  std::map<std::pair<int64_t, std::string>, size_t> started;
  std::map<std::pair<std::string, size_t>, size_t> positions;
  for (const RunLog& log : logs) {
    for (const LoggedWatcher& watcher : log.watchers) {
      size_t position = groups.size();
      if (watcher.rank) {
        const size_t order = started[{*watcher.rank, watcher.name}]++;
        position = positions.emplace(std::pair(watcher.name, order), position).first->second;
      }
      groups.resize(std::max(groups.size(), position + 1));
      groups[position].push_back(&watcher);
    }
  }
  for (Ranks& ranks : groups) {
    std::ranges::sort(ranks, {}, &LoggedWatcher::rank);
  }
  return groups;
}

Timeline timeline_of(const Ranks& ranks) {
  Timeline timeline{ranks.front()->name, ranks.front()->framework, kLargestStep, -kLargestStep,
                    ranks.front()->curves};
  for (const LoggedWatcher* watcher : ranks) {
    for (const Curve& curve : watcher->curves) {
      if (!curve.empty()) {
        timeline.first_step = std::min(timeline.first_step, curve.front().step);
        timeline.last_step = std::max(timeline.last_step, curve.back().step);
      }
    }
    if (ranks.size() > 1) {
      timeline.rank_losses[watcher->rank.value_or(0)] =
          watcher->curves[static_cast<size_t>(Measure::Loss)];
    }
  }
  return timeline;
}

// An event that several ranks logged is listed once.
std::vector<RunEvent> events_of(const Ranks& ranks, size_t timeline) {
  std::map<std::string, std::map<int64_t, RunEvent>> by_kind;
  for (const LoggedWatcher* watcher : ranks) {
    for (const LoggedEvent& logged : watcher->events) {
      const int64_t step = bounded(logged.step);
      auto& events = by_kind[logged.kind];
      RunEvent& event =
          events.emplace(step, RunEvent{logged.kind, step, logged.message, timeline}).first->second;
      if (watcher->rank && std::ranges::count(event.ranks, *watcher->rank) == 0) {
        event.ranks.push_back(*watcher->rank);
      }
      event.since = logged.since ? std::min(bounded(*logged.since), step) : event.since;
      if (events.size() > kMostEventsOfAKind) {
        events.erase(std::prev(events.end()));
      }
    }
  }
  std::vector<RunEvent> all;
  for (const auto& [kind, events] : by_kind) {
    for (const auto& [step, event] : events) {
      all.push_back(event);
    }
  }
  return all;
}

void add_lead_up(const Ranks& ranks, const Timeline& timeline, RunEvent& event) {
  for (const LoggedWatcher* watcher : ranks) {
    // Each rank may have its own part of a parameter.
    if (const auto norms = watcher->norms.find(event.step);
        norms != watcher->norms.end() && event.moves.empty()) {
      event.has_norms = true;
      event.moves = moves_before(event, norms->second);
    }
  }
  if (event.kind != "end") {
    event.departure = departure_before(event, timeline.rank_losses);
  }
  const int64_t began = std::min({event.since.value_or(event.step),
                                  event.moves.empty() ? event.step : event.moves.front().after,
                                  event.departure ? event.departure->step : event.step});
  const int64_t steps = std::max(kLeadUpSteps - 1, (event.step - began) * 3 / 2);
  event.lead_up_from = std::min(std::max(event.step - steps, timeline.first_step), event.step);
}

void add_timeline(const Ranks& ranks, RunHistory& history) {
  const Timeline& timeline = history.timelines.emplace_back(timeline_of(ranks));
  std::vector<RunEvent> events = events_of(ranks, history.timelines.size() - 1);
  if (std::ranges::none_of(events, &RunEvent::has_lead_up)) {
    events.push_back({"end", timeline.last_step,
                      "there was no spike and no failure, but a parameter ran away",
                      history.timelines.size() - 1});
  }
  for (RunEvent& event : events) {
    if (event.has_lead_up()) {
      add_lead_up(ranks, timeline, event);
    }
    if (event.kind != "end" || !event.moves.empty()) {
      history.events.push_back(std::move(event));
    }
  }
}

LoggedWatcher watcher_in(const Trace& trace, std::optional<double> loss,
                         std::optional<double> gradient_norm) {
  constexpr std::array kFields = {&EarlierStep::loss, &EarlierStep::gradient_norm,
                                  &EarlierStep::parameter_norm, &EarlierStep::learning_rate,
                                  &EarlierStep::loss_scale};
  const Summary& summary = trace.summary;
  LoggedWatcher watcher;
  watcher.framework = summary.framework;
  ParameterCurves norms;
  std::vector<EarlierStep> steps = trace.history;
  EarlierStep& now = steps.emplace_back();
  now.step = summary.step;
  now.loss = loss;
  now.gradient_norm = gradient_norm;
  std::ranges::stable_sort(steps, {}, &EarlierStep::step);
  for (const EarlierStep& earlier : steps) {
    const int64_t step = bounded(earlier.step);
    for (size_t measure = 0; measure < kFields.size(); ++measure) {
      const bool is_the_spike = summary.spike && earlier.step == summary.step &&
                                summary.spike->measure == kMeasureNames[measure];
      if (const auto value = is_the_spike ? summary.spike->value : earlier.*kFields[measure]) {
        watcher.curves[measure].push_back({step, *value});
      }
    }
    for (const auto& [name, norm] : earlier.parameter_norms) {
      norms.weights[name].push_back({step, norm});
    }
    for (const auto& [name, norm] : earlier.gradient_norms) {
      norms.gradients[name].push_back({step, norm});
    }
  }
  if (!norms.weights.empty() || !norms.gradients.empty()) {
    watcher.norms[bounded(summary.step)] = std::move(norms);
  }
  if (summary.spike) {
    watcher.events.push_back({"spike", summary.step, "", summary.spike->since});
  } else if (summary.symptom) {
    watcher.events.push_back({summary.handled ? "handled" : "failure", summary.step, "", {}});
  }
  return watcher;
}

void name_traces(const Run& run, RunHistory& history) {
  for (RunEvent& event : history.events) {
    for (const TraceFile& file : run.traces) {
      const Summary& summary = file.summary;
      const bool is_of_event = summary.step == event.step && summary.symptom &&
                               summary.spike.has_value() == (event.kind == "spike");
      if (is_of_event && !summary.is_summary_only &&
          (event.trace.empty() || summary.failed_first())) {
        event.trace = file.path;
      }
    }
  }
}

// Each rank may have its own log, and each host its own folder. Other folders of one program are
// trainings of their own, as in a sweep.
std::vector<RunLog> logs_of(const RunLog& log, const Runs& runs, bool is_named) {
  const auto has_ranks = [](const RunLog& each) {
    return std::ranges::any_of(each.watchers, [](const auto& x) { return x.rank.has_value(); });
  };
  std::vector<RunLog> logs = is_named ? logs_beside(log) : std::vector<RunLog>();
  for (const std::vector<Run>* some : {&runs.last, &runs.earlier}) {
    for (const Run& other : *some) {
      if (other.log && other.log->run == log.run &&
          (fs::path(other.log->path).parent_path() == fs::path(log.path).parent_path() ||
           (has_ranks(log) && has_ranks(*other.log)))) {
        logs.push_back(*other.log);
      }
    }
  }
  std::ranges::sort(logs, {}, &RunLog::path);
  return logs;
}

RunHistory history_of_run(const Run& run, const Runs& runs, bool is_named) {
  if (!run.log) {
    const std::string path = default_trace({.last = {run}}).path;
    const Trace trace = read_trace(path);
    require(!trace.history.empty(), path, " has no run log and holds no earlier steps; `watch`, ",
            "the callbacks and `nanhunt record` keep a history");
    return history_of(trace, std::nullopt);
  }
  RunHistory history = history_of(logs_of(*run.log, runs, is_named));
  name_traces(run, history);
  return history;
}

}  // namespace

RunHistory history_of(const Trace& trace, std::optional<double> loss,
                      std::optional<double> gradient_norm) {
  RunHistory history;
  history.run = trace.summary.run;
  history.files = {trace.path};
  const LoggedWatcher watcher = watcher_in(trace, loss, gradient_norm);
  add_timeline({&watcher}, history);
  Timeline& timeline = history.timelines.front();
  timeline.last_step = std::max(timeline.last_step, bounded(trace.summary.step));
  return history;
}

RunHistory history_of(const std::vector<RunLog>& logs) {
  RunHistory history;
  history.run = logs.front().run;
  for (const Ranks& ranks : group_ranks(logs)) {
    add_timeline(ranks, history);
  }
  std::set<std::string> notes;
  for (const RunLog& log : logs) {
    require(log.damage.empty(), log.damage);
    history.files.push_back(log.path);
    history.checked = std::max(history.checked.value_or(0), log.checked);
    history.complete = history.complete && log.complete;
    if (!log.failures.empty() &&
        std::ranges::count(history.events, "failure", &RunEvent::kind) == 0) {
      notes.insert(cat("step ", log.failures.front().step,
                       " was bad, and the log does not say that the training went on"));
    }
    if (!log.why_blind.empty() && (log.checked > 0 || logs.size() == 1)) {
      notes.insert("steps may be missing: " + log.why_blind);
    }
    if (!log.how_it_ended.empty() && log.checked > 0 && log.failures.empty()) {
      notes.insert("the command did not end well: " + log.how_it_ended);
    }
  }
  history.notes.assign(notes.begin(), notes.end());
  std::ranges::stable_sort(history.events, {}, &RunEvent::step);
  return history;
}

HistoryReport read_history(const std::string& path) {
  const Runs runs = find_runs(std::vector<std::string>(path.empty() ? 0 : 1, path), false);
  std::error_code ignored;
  const bool is_named = !path.empty() && !fs::is_directory(path, ignored);
  HistoryReport report;
  std::vector<std::string> problems;
  std::set<std::string> shown;
  for (const Run& run : runs.last) {
    try {
      if (!run.log || !shown.contains(run.log->path)) {
        report.runs.push_back(history_of_run(run, runs, is_named));
        shown.insert(report.runs.back().files.begin(), report.runs.back().files.end());
      }
    } catch (const Error& error) {
      problems.emplace_back(error.what());
      report.notes.push_back("passed over: " + problems.back());
    }
  }
  if (report.runs.empty()) {
    fail(problems.front());
  }
  std::vector<std::string> earlier;
  for (const Run& run : runs.earlier) {
    if (run.log && !shown.contains(run.log->path)) {
      earlier.push_back(run.log->path);
    }
  }
  if (!earlier.empty()) {
    report.notes.push_back("to see an earlier run, name its log: " + listed(earlier, 3));
  }
  return report;
}

}  // namespace nanhunt
