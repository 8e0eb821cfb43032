// The report on a finite step at which a run left its usual level.
#include <algorithm>

#include "bisect/bisect.h"
#include "causes/causes.h"
#include "diagnose/fault.h"
#include "history/history.h"
#include "inspect/profile.h"
#include "session/recording_check.h"

namespace nanhunt {
namespace {

// Only the first rank that sees a spike writes it. The others may log it this many steps later.
constexpr int64_t kStepsOfOneSpike = 32;

// Clipping gives many steps the same norm, so the two largest are then equal.
bool has_clipped_norms(const Trace& trace) {
  std::vector<double> norms;
  for (const EarlierStep& step : trace.history) {
    if (step.gradient_norm && std::isfinite(*step.gradient_norm)) {
      norms.push_back(*step.gradient_norm);
    }
  }
  std::ranges::sort(norms, std::greater<>());
  return norms.size() > 1 && norms[1] > 0.999 * norms[0];
}

// The replay's gradient is this rank's own, before any clipping. The history may have another.
RunHistory history_up_to(const SpikeContext& context) {
  const Trace& trace = context.trace;
  if (!context.why_unusable().empty()) {
    return history_of(trace, std::nullopt);
  }
  const bool has_norm = trace.history.back().gradient_norm && trace.summary.world_size == 1 &&
                        !context.gradient_norms().empty() && !has_clipped_norms(trace);
  return history_of(trace, context.loss(),
                    has_norm ? std::optional(context.gradient_norm()) : std::nullopt);
}

void add_spikes_of_ranks(const Run& run, const Summary& chosen, Finding& finding) {
  std::vector<std::string> values;
  for (const TraceFile& file : run.traces) {
    const Summary& other = file.summary;
    if (other.spike && finding.spike && other.spike->measure == finding.spike->measure &&
        other.step == chosen.step && other.rank != chosen.rank) {
      values.push_back(cat(number(other.spike->value), " on rank ", other.rank));
    }
  }
  if (!values.empty() && finding.spike) {
    finding.notes.push_back(cat(measure_of(*finding.spike), " rose most on rank ", chosen.rank,
                                "; it is ", listed(values)));
  }
}

}  // namespace

Report bisect_spike(Session& session) {
  const Trace& trace = session.trace();
  SpikeContext context(trace, session.backend(), session.replay_options());

  Finding finding;
  add_step(trace, finding);
  finding.spike = context.spike;
  finding.symptom = describe(context.spike);
  session.set_task("trying what-ifs");
  name_cause(context, finding);

  Report report = report_on(trace);
  report.verdict = Verdict::Found;
  report.traces_found = 1;
  report.traces_replayed = context.replay.has_run() ? 1 : 0;
  report.findings = {std::move(finding)};
  report.notes = notes_on(trace);
  note_host_runs(session.backend(), report.notes);
  if (!trace.history.empty()) {
    report.history = std::make_shared<RunHistory>(history_up_to(context));
  }
  if (session.settings().profile) {
    add_profile(context.replay, report);
  }
  return report;
}

Report bisect_spikes(const Run& run, const Settings& settings) {
  const int64_t earliest = run.spikes().front().step;
  const std::string untraced = cat("step ", earliest, " is a spike, but its trace is missing");
  Report report;
  if (const TraceFile* file = first_spike(run.traces)) {
    Session session(file->path, settings);
    report = bisect_spike(session);
    add_spikes_of_ranks(run, file->summary, report.findings.front());
    if (report.step - earliest > (file->summary.world_size > 1 ? kStepsOfOneSpike : 0)) {
      report.notes.push_back(untraced + "; the one that is explained may only follow from it");
    }
  } else {
    report.verdict = Verdict::Inconclusive;
    report.step = earliest;
    report.conclusion = untraced;
  }
  if (run.log && !run.log->why_blind.empty()) {
    report.notes.push_back("a failure could have gone unseen: " + run.log->why_blind);
  }
  return report;
}

}  // namespace nanhunt
