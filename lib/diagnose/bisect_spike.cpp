// The report on a finite step at which a run left its usual level.
#include <algorithm>

#include "causes/causes.h"
#include "diagnose/agreement.h"
#include "diagnose/bisect.h"
#include "diagnose/fault.h"
#include "diagnose/profile.h"
#include "history/history.h"

namespace nanhunt {
namespace {

// Only the first rank that sees a spike writes it. The others may log it this many steps later.
constexpr int64_t kStepsOfOneSpike = 32;

// Clipping gives many steps the same norm.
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
RunHistory history_up_to(const SpikeScene& scene) {
  const Trace& trace = scene.trace;
  if (!scene.doubt().empty()) {
    return history_of(trace, std::nullopt);
  }
  const bool has_norm = trace.history.back().gradient_norm && trace.summary.world_size == 1 &&
                        !scene.gradient_norms().empty() && !has_clipped_norms(trace);
  return history_of(trace, scene.loss(),
                    has_norm ? std::optional(scene.gradient_norm()) : std::nullopt);
}

void tell_of_ranks(const Run& run, const Summary& chosen, Finding& finding) {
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
  SpikeScene scene(trace, session.backend(), session.replay_options());

  Finding finding;
  add_step(trace, finding);
  finding.spike = scene.spike;
  finding.symptom = describe(scene.spike);
  session.set_task("trying what-ifs");
  name_cause(scene, finding);

  Report report;
  report.verdict = Verdict::Found;
  report.trace = trace.path;
  report.step = trace.summary.step;
  report.ops = tally_ops(trace);
  report.traces_found = 1;
  report.traces_replayed = scene.replay.has_run() ? 1 : 0;
  report.findings = {std::move(finding)};
  report.notes = notes_on(trace);
  note_host_runs(session.backend(), report.notes);
  if (!trace.history.empty()) {
    report.history = std::make_shared<RunHistory>(history_up_to(scene));
  }
  if (session.settings().profile) {
    add_profile(scene.replay, report);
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
    tell_of_ranks(run, file->summary, report.findings.front());
    if (report.step - earliest > (file->summary.world_size > 1 ? kStepsOfOneSpike : 0)) {
      report.notes.push_back(untraced + "; the one that is explained may only follow from it");
    }
  } else {
    report.verdict = Verdict::Inconclusive;
    report.step = earliest;
    report.why_inconclusive = untraced;
  }
  if (run.log && !run.log->why_blind.empty()) {
    report.notes.push_back("a failure could have gone unseen: " + run.log->why_blind);
  }
  return report;
}

}  // namespace nanhunt
