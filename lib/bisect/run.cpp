// The verdict on whole runs: what their logs say, and what their traces show.
#include <algorithm>

#include "bisect/bisect.h"
#include "finding/wording.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

constexpr size_t kMostRunsNamed = 20;

std::string name_of(const Run& run) {
  if (run.log) {
    return run.log->path;
  }
  const auto failed = std::ranges::find_if(run.traces, &TraceFile::is_failure);
  return failed == run.traces.end() ? run.traces.front().path : failed->path;
}

// A sentence that starts with the step, as the recorders' messages do.
std::string sentence_on(const BadStep& bad, const char* fate) {
  const std::string when = cat("step ", bad.step, " ");
  if (bad.message.starts_with(when)) {
    return bad.message;
  }
  return when + fate + (bad.message.empty() ? "" : cat(" (", bad.message, ")"));
}

// The program went on after these, so each stands alone.
Report bisect_handled(const std::vector<TraceFile>& files, const Settings& settings) {
  Report report;
  int replayed = 0;
  for (auto first = files.begin(); first != files.end() && report.verdict != Verdict::Found;) {
    const auto end = std::find_if(first, files.end(), [&](const TraceFile& file) {
      return file.summary.step != first->summary.step;
    });
    report = bisect_steps({first, end}, settings);
    replayed += report.traces_replayed;
    first = end;
  }
  report.traces_replayed = replayed;
  for (Finding& finding : report.findings) {
    finding.handled = true;
  }
  return report;
}

Report without_trace(std::string why) {
  Report report;
  report.verdict = Verdict::Inconclusive;
  report.conclusion = std::move(why);
  return report;
}

Report bisect_logged_failure(const Run& run, const BadStep& failure,
                             const std::vector<TraceFile>& unhandled, const Settings& settings) {
  const std::string failed = sentence_on(failure, "failed");
  if (std::ranges::none_of(unhandled, &TraceFile::is_failure)) {
    if (!run.unreadable.empty()) {
      fail(failed, ", but its trace may be the one that cannot be read: ", run.unreadable.front());
    }
    Report report = without_trace(failed + ", but its trace is missing");
    report.step = failure.step;
    // The recorder may have been killed before it knew that the program would not go on.
    for (const TraceFile& file : run.traces) {
      if (file.summary.handled && file.summary.step == failure.step) {
        report.notes.push_back(cat(file.path, " has that step, marked as handled; name it to see"));
      }
    }
    return report;
  }
  Report report = bisect_steps(unhandled, settings);
  if (report.verdict == Verdict::Clean) {
    report.verdict = Verdict::Inconclusive;
  }
  const auto is_its_trace = [&](const TraceFile& file) {
    return file.summary.step == failure.step;
  };
  if (failure.step < report.step && std::ranges::none_of(unhandled, is_its_trace)) {
    report.notes.push_back(failed + " earlier, but its trace is missing");
  }
  return report;
}

Report bisect_traces(const Run& run, const Settings& settings) {
  std::vector<TraceFile> handled;
  std::vector<TraceFile> unhandled;
  for (const TraceFile& file : run.traces) {
    if (!file.summary.spike) {
      (file.summary.handled ? handled : unhandled).push_back(file);
    }
  }
  if (run.log && !run.log->failures.empty()) {
    return bisect_logged_failure(run, run.log->failures.front(), unhandled, settings);
  }
  Report report = bisect_steps(unhandled, settings);
  if (report.verdict != Verdict::Clean) {
    if (!run.log || !run.log->complete || !run.log->why_blind.empty() || run.failed_step()) {
      return report;
    }
    // The run checked this step and passed it, so the bad values are ones that `ignore` covers.
    const std::string kept = report.trace;
    report = {};
    report.notes.push_back(
        cat("the kept step in ", kept, " has NaN or Inf that were no failure; name it to see why"));
  }
  // The unreadable trace may be the one that failed.
  if (!run.unreadable.empty()) {
    fail(run.unreadable.front());
  }
  if (!run.spikes().empty()) {
    return bisect_spikes(run, settings);
  }
  if (run.log && !run.log->why_blind.empty()) {
    return without_trace("a failure could have gone unseen: " + run.log->why_blind);
  }
  if (!handled.empty()) {
    Report other = bisect_handled(handled, settings);
    if (other.verdict == Verdict::Found || !run.log) {
      return other;
    }
    report.notes.push_back(cat("no op can be blamed in the handled step of ", other.trace));
  }
  return report;
}

void add_bad_steps(const std::vector<BadStep>& steps, int64_t total, const char* cause,
                   const std::string& noun, Report& report) {
  for (const BadStep& bad : steps) {
    const bool is_shown = !report.findings.empty() && report.findings.front().handled &&
                          report.findings.front().step == bad.step;
    if (!is_shown) {
      report.warnings.push_back({cause, sentence_on(bad, "was bad"), std::nullopt, bad.step});
    }
  }
  if (total > std::ssize(steps)) {
    report.notes.push_back(cat("the run had ", counted(total, noun), " in all"));
  }
}

void add_spikes(const Run& run, Report& report) {
  const TraceFile* first = first_spike(run.traces);
  if (first != nullptr && !report.findings.empty() && !report.findings.front().spike &&
      first->summary.step < report.step) {
    report.notes.push_back(cat("the spike at step ", first->summary.step,
                               " may have led to this; `nanhunt bisect ", first->path,
                               "` explains it"));
  }
  for (const BadStep& spike : run.spikes()) {
    const bool is_shown = !report.findings.empty() && report.findings.front().spike &&
                          report.findings.front().step == spike.step;
    if (!is_shown) {
      report.warnings.push_back(
          {kSpikeWarning, sentence_on(spike, "is a spike"), std::nullopt, spike.step});
    }
  }
}

// In rising order of what the user must see first.
enum class Severity : uint8_t { Clean, Handled, Spike, Inconclusive, Failure };

Severity severity_of(const Report& report) {
  if (report.verdict != Verdict::Found) {
    return report.verdict == Verdict::Clean ? Severity::Clean : Severity::Inconclusive;
  }
  const Finding& first = report.findings.front();
  return first.spike ? Severity::Spike : first.handled ? Severity::Handled : Severity::Failure;
}

void name_other_runs(const std::vector<const Run*>& runs, const char* which, Report& report) {
  size_t count = 0;
  for (const Run* run : runs) {
    const std::optional<int64_t> step = run->failed_step();
    const bool is_damaged = run->log && !run->log->damage.empty();
    if ((step || is_damaged) && ++count <= kMostRunsNamed) {
      report.notes.push_back(step ? cat(which, " run failed at step ", *step, ": ", name_of(*run))
                                  : "passed over: " + run->log->damage);
    } else if (const std::vector<BadStep> spikes = run->spikes();
               !step && !is_damaged && !spikes.empty() && ++count <= kMostRunsNamed) {
      report.notes.push_back(
          cat(which, " run had a spike at step ", spikes.front().step, ": ", name_of(*run)));
    }
  }
  if (count > kMostRunsNamed) {
    report.notes.push_back(cat(count - kMostRunsNamed, " more runs failed or cannot be read"));
  }
}

}  // namespace

void add_log(const RunLog& log, Report& report) {
  report.run = RunSummary{log.run, log.path, log.checked, log.complete};
  add_bad_steps(log.handled, log.handled_total, kHandledWarning, "handled step", report);
  add_bad_steps(log.warnings, log.warning_total, kOutsideTrainingWarning, "warning", report);
  if (!log.how_it_ended.empty() && report.verdict == Verdict::Clean) {
    report.notes.push_back("the command did not end well: " + log.how_it_ended);
  }
  if (!log.complete && report.verdict == Verdict::Clean) {
    report.notes.emplace_back(
        "the run log has no end: a process was killed or is still running, and later steps are "
        "not known");
  }
}

void name_earlier_runs(const Runs& runs, Report& report) {
  std::vector<const Run*> earlier;
  earlier.reserve(runs.earlier.size());
  for (const Run& run : runs.earlier) {
    // One program writes a log into the folder of each of its watchers.
    const bool is_reported =
        run.log && report.run && run.log->run == report.run->id && run.failed_step() == report.step;
    if (!is_reported) {
      earlier.push_back(&run);
    }
  }
  name_other_runs(earlier, "an earlier", report);
}

Report bisect_run(const Run& run, const Settings& settings) {
  if (run.log && !run.log->damage.empty()) {
    const std::optional<int64_t> step = run.failed_step();
    fail(run.log->damage, step ? cat("; step ", *step, " failed") : "",
         step && !run.traces.empty() ? ", so name its trace" : "");
  }
  Report report;
  try {
    report = bisect_traces(run, settings);
  } catch (const Error& error) {
    const std::string step = cat("step ", run.failed_step().value_or(0), " ");
    if (!run.log || !run.failed_step() || std::string_view(error.what()).starts_with(step)) {
      throw;
    }
    fail(step, "failed, but ", error.what());
  }
  for (const std::string& problem : run.unreadable) {
    report.notes.push_back("passed over: " + problem);
  }
  report.traces_found = static_cast<int>(run.traces.size());
  if (run.log) {
    add_log(*run.log, report);
  }
  add_spikes(run, report);
  return report;
}

Report bisect_runs(const Runs& runs, const Settings& settings) {
  Report report;
  const Run* chosen = nullptr;
  std::vector<std::string> problems;
  for (const Run& run : runs.last) {
    try {
      Report own = bisect_run(run, settings);
      if (chosen == nullptr || severity_of(own) > severity_of(report)) {
        report = std::move(own);
        chosen = &run;
      }
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
    if (severity_of(report) == Severity::Failure) {
      break;
    }
  }
  if (!problems.empty() && severity_of(report) < Severity::Failure) {
    fail(problems.front());
  }
  if (!runs.unwritable.empty() && severity_of(report) < Severity::Inconclusive) {
    report = without_trace("a failure could have gone unseen: " + runs.unwritable);
    chosen = nullptr;
  }
  for (const std::string& problem : problems) {
    report.notes.push_back("passed over: " + problem);
  }
  std::vector<const Run*> others;
  for (const Run& run : runs.last) {
    if (&run == chosen) {
      continue;
    }
    others.push_back(&run);
    if (run.log && report.verdict == Verdict::Clean) {
      Report own;
      add_log(*run.log, own);
      for (Warning& warning : own.warnings) {
        warning.message += cat(" (", run.log->path, ")");
        report.warnings.push_back(std::move(warning));
      }
    }
  }
  if (report.verdict == Verdict::Clean && !others.empty()) {
    report.notes.push_back(cat("clean too: ", counted(std::ssize(others), "other run")));
  }
  name_other_runs(others, "another", report);
  name_earlier_runs(runs, report);
  return report;
}

}  // namespace nanhunt
