#include "audit/audit.h"

#include <algorithm>

#include "audit/traps.h"
#include "bisect/bisect.h"
#include "blame/retention.h"
#include "inspect/profile.h"
#include "session/recording_check.h"
#include "session/verdict.h"

namespace nanhunt {
namespace {

constexpr std::array kTraps = {traps::silent_index,      traps::unguarded_where,
                               traps::emptiable_softmax, traps::little_headroom,
                               traps::lost_epsilon,      traps::unguarded_maths};

// Adds the step's traps to those of the report. Gives false if the step is not healthy.
bool audit_step(Session& session, Report& report) {
  const Trace& trace = session.trace();
  ReplayOptions options = session.replay_options();
  options.retention = keep_for_blame;
  Replay base(trace, session.backend(), options);
  if (!trace.is_partial()) {
    base.run();
  }
  if (verdict_of(base, find_symptom(base)) != Verdict::Clean) {
    return false;
  }
  require(!trace.is_partial(), trace.path,
          " omits tensors to stay within max_trace_bytes, and an audit needs them all");
  session.set_task("trying what-ifs");
  Auditor auditor(base, session.settings().profile);
  auditor.findings = std::move(report.findings);
  for (const auto look_for : kTraps) {
    look_for(auditor);
  }
  report.findings = std::move(auditor.findings);
  report.trace = trace.path;
  report.step = trace.summary.step;
  report.ops = tally_ops(trace);
  for (const std::string& note : notes_on(trace)) {
    if (std::ranges::count(report.notes, note) == 0) {
      report.notes.push_back(note);
    }
  }
  if (session.settings().profile) {
    add_profile(base, report);
  }
  return true;
}

Report bisect_instead(const Runs& runs, const Settings& settings) {
  Report report = bisect_runs(runs, settings);
  const bool is_spike = !report.findings.empty() && report.findings.front().spike;
  report.notes.push_back(report.trace.empty()
                             ? "there was no audit"
                             : cat("a step ", is_spike ? "is a spike" : "fails already",
                                   ", so this is what bisect finds; there was no audit"));
  return report;
}

bool log_forbids_audit(const Run& run) {
  return run.log && (!run.log->failures.empty() || !run.log->spikes.empty() ||
                     !run.log->why_blind.empty() || !run.log->damage.empty());
}

}  // namespace

Report audit_runs(const Runs& runs, const Settings& settings) {
  if (!runs.unwritable.empty() || std::ranges::any_of(runs.last, log_forbids_audit)) {
    return bisect_instead(runs, settings);
  }
  Report report;
  report.command = Command::Audit;
  for (const Run& run : runs.last) {
    for (const TraceFile& file : run.traces) {
      // The log lists a handled step.
      if (run.log && file.summary.handled) {
        continue;
      }
      ++report.traces_found;
      if (file.summary.is_summary_only && !file.summary.symptom) {
        continue;
      }
      Session session(file.path, settings);
      ++report.traces_replayed;
      if (!audit_step(session, report)) {
        const bool has_ranks = file.summary.world_size > 1;
        return bisect_instead({.last = {has_ranks ? run : Run{run.log, {file}, run.unreadable}}},
                              settings);
      }
    }
  }
  for (const Run& run : runs.last) {
    // What was not read was not audited.
    if (!run.unreadable.empty()) {
      fail(run.unreadable.front());
    }
    if (run.log) {
      add_log(*run.log, report);
    }
  }
  name_earlier_runs(runs, report);
  std::ranges::stable_sort(report.findings, {}, [](const Finding& finding) {
    return std::pair(finding.step, finding.op ? finding.op->index : kNone);
  });
  require(report.traces_replayed > 0 || report.traces_found == 0,
          "there is nothing to audit in the outline of a rank's step");
  report.verdict = report.findings.empty() ? Verdict::Clean : Verdict::Found;
  return report;
}

}  // namespace nanhunt
