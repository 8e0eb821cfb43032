#include <algorithm>

#include "bisect/bisect.h"
#include "bisect/compiler_finding.h"
#include "bisect/device_check.h"
#include "blame/retention.h"
#include "diagnose/find_fault.h"
#include "diagnose/warnings.h"
#include "history/history.h"
#include "inspect/profile.h"
#include "proof/all_faults.h"
#include "proof/birth_proofs.h"
#include "proof/fixes.h"
#include "session/recording_check.h"
#include "session/verdict.h"

namespace nanhunt {
namespace {

Finding without_proof(Replay& base, Fault& fault, const std::string& reason) {
  Finding finding = with_origin(base, fault);
  finding.confirmed = {std::nullopt, reason};
  finding.fix = untried_fix(base.trace(), fault, reason);
  // This proof ends at the birth, so a partial trace may have all that it takes.
  if (finding.samples && base.trace().is_partial() && !base.has_work_limit()) {
    finding.samples_verified = verify_rows(base, {}, fault);
  }
  return finding;
}

bool blames_compiler(const Finding& finding) {
  return finding.origin && finding.origin->kind == OriginKind::Compiler;
}

bool is_in_unwritten_leaf(const Trace& trace, const Fault& fault) {
  return fault.event.kind == Event::Kind::Leaf && is_unwritten(trace, fault.event.value);
}

// A trace does not hold what unwritten memory held. If the step fails with NaN there, and only so,
// that memory is why the run failed.
std::vector<Finding> findings_in_unwritten_memory(Session& session) {
  const Trace& trace = session.trace();
  if (std::ranges::count(trace.leaves, kNone, &Leaf::tensor) == 0) {
    return {};
  }
  ReplayOptions options = session.replay_options();
  options.retention = keep_for_blame;
  options.poisons_unwritten = true;
  Replay poisoned(trace, session.backend(), options);
  poisoned.run();
  const std::optional<Symptom> symptom = find_symptom(poisoned);
  std::optional<Fault> fault = symptom ? find_fault(poisoned, *symptom) : std::nullopt;
  if (!fault || !is_in_unwritten_leaf(trace, *fault)) {
    return {};
  }
  fault->finding.notes.emplace_back(
      "what that memory held is not in the trace; the replay puts NaN there");
  return prove_all_faults(session, poisoned, std::move(*fault));
}

std::vector<Finding> findings_of(Session& session, Replay& base,
                                 const std::optional<Symptom>& symptom) {
  const std::string no_proof = base.has_run() ? "the replay itself ends finite"
                               : base.has_work_limit()
                                   ? "--no-replay"
                                   : "the trace omits tensors to stay within max_trace_bytes";
  session.set_task("following the trail");
  try {
    std::optional<Finding> compiled = compiler_finding(session, base, symptom);
    std::optional<Fault> fault = symptom && !compiled ? find_fault(base, *symptom) : std::nullopt;
    if (base.has_run() && (!symptom || (fault && is_in_unwritten_leaf(base.trace(), *fault)))) {
      if (std::vector<Finding> all = findings_in_unwritten_memory(session); !all.empty()) {
        return all;
      }
    }
    if (compiled) {
      return {std::move(*compiled)};
    }
    if (fault) {
      return base.has_run() ? prove_all_faults(session, base, std::move(*fault))
                            : std::vector{without_proof(base, *fault, no_proof)};
    }
  } catch (const Unavailable&) {
    // The recorded counts may still place it.
  }
  if (std::optional<Fault> fault = find_recorded_fault(base, symptom)) {
    return {without_proof(base, *fault, no_proof)};
  }
  return {};
}

}  // namespace

Report bisect_step(Session& session) {
  const Trace& trace = session.trace();
  if (trace.summary.spike) {
    return bisect_spike(session);
  }
  ReplayOptions options = session.replay_options();
  options.retention = keep_for_blame;
  Replay base(trace, session.backend(), options);
  if (session.settings().replay && !trace.is_partial()) {
    base.run();
  }

  Report report = report_on(trace);
  report.traces_found = 1;
  report.traces_replayed = base.has_run() ? 1 : 0;
  report.notes = notes_on(trace);
  note_host_runs(session.backend(), report.notes);
  const std::optional<Symptom> symptom = find_symptom(base);
  const Verdict verdict = verdict_of(base, symptom);
  if (verdict == Verdict::Found || (verdict == Verdict::Inconclusive && !symptom)) {
    report.findings = findings_of(session, base, symptom);
  }
  // NaN or Inf that came through a collective has its cause in another rank's trace.
  if (!report.findings.empty() && report.findings.front().cause.empty()) {
    report.arrival = report.findings.front().op->index;
    report.findings.clear();
  }
  if (verdict != Verdict::Clean) {
    report.verdict = report.findings.empty() ? Verdict::Inconclusive : Verdict::Found;
  }
  if (base.has_run()) {
    report.warnings = silent_index_warnings(base);
    // An index that a check has refused did not pass silently.
    std::erase_if(report.warnings, [&](const Warning& warning) {
      return std::ranges::any_of(report.findings, [&](const Finding& finding) {
        return finding.cause == warning.cause && finding.op && warning.op &&
               finding.op->index == warning.op->index;
      });
    });
    const bool says_so = !report.findings.empty() && blames_compiler(report.findings.front());
    if (const std::vector<Disagreement> all = disagreements(base); !all.empty() && !says_so) {
      report.notes.push_back(cat("replay and recording differ in ",
                                 counted(std::ssize(all), "place"), "; first, ",
                                 describe(all.front())));
    }
  }
  if (report.verdict == Verdict::Inconclusive && report.arrival == kNone && trace.is_partial()) {
    report.notes.emplace_back(
        "the recorded counts and the tensors that are left do not tell whether or where the step "
        "failed");
  } else if (report.verdict == Verdict::Inconclusive && report.arrival == kNone) {
    const std::optional<RecordedSymptom>& recorded = trace.summary.symptom;
    report.notes.push_back(
        symptom ? "on replay, NaN or Inf " + describe(base, *symptom) +
                      ", but no op can be blamed for the recorded run"
                : cat("the run failed when recorded",
                      recorded ? " (" + recorded->kind + ": " + recorded->name + ")" : "",
                      trace.op_count() == 0 ? ", but the trace holds no op"
                                            : ", but the replay ends finite"));
  }
  if (base.has_run()) {
    check_on_second_device(session, base, report);
  }
  if (!trace.history.empty()) {
    report.history = std::make_shared<RunHistory>(history_of(trace, loss_of(base)));
  }
  if (session.settings().profile) {
    add_profile(base, report);
  }
  return report;
}

}  // namespace nanhunt
