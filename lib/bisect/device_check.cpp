#include "bisect/device_check.h"

#include "causes/causes.h"
#include "compare/op_comparison.h"
#include "compare/step_comparison.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

bool blames_kernel(const Finding& finding) {
  return cause_of(finding).blames(Culprit::Kernel);
}

// The first device computes the op wrongly, so the cause that was found on it does not stand.
void withdraw_cause(const Difference& difference, Report& report) {
  report.findings.resize(1);
  Finding& finding = report.findings.front();
  blame_device(difference.suspect, difference.reason == MismatchKind::Hardware).state(finding);
  finding.samples.reset();
  finding.samples_verified.reset();
  finding.origin.reset();
  finding.stopgap.reset();
  finding.confirmed = {std::nullopt, "the device is at fault"};
  finding.fix = {finding.advice, finding.confirmed, ""};
}

void compare_at_finding(Session& session, Replay& base, Backend& second, Report& report) {
  Finding& finding = report.findings.front();
  const std::optional<Difference> difference =
      OpComparer(base, second, session.settings().threads).compare(finding.op->index);
  std::string opinion = "mathematics";
  if (difference) {
    if (difference->in_class && difference->suspect == session.backend().name() &&
        !blames_kernel(finding)) {
      withdraw_cause(*difference, report);
    }
    opinion = name_in(kMismatchKindNames, difference->reason);
    finding.notes.push_back("second opinion: " + difference->message);
  } else if (blames_kernel(finding)) {
    opinion = "kernel";
    finding.notes.push_back(cat("second opinion: ", second.name(), " agrees with ",
                                session.backend().name(),
                                ", so suspect the framework's own kernel or compiler, or else the "
                                "hardware that recorded the step"));
  } else {
    finding.notes.push_back(
        cat("second opinion: ", second.name(),
            " gives the same from the same operands, so it is the mathematics"));
  }
  finding.details.insert_or_assign("second_opinion", Detail(std::move(opinion)));
}

bool was_finite_when_recorded(const Trace& trace, int op) {
  const std::span<const Result> results = trace.results(op);
  return !results.empty() && std::ranges::all_of(results, [](const Result& result) {
    return result.recorded && result.recorded->bad() == 0;
  });
}

// For a failure that the replay and the recording do not share.
void compare_whole_step(Session& session, const Replay& base, Backend& second, Report& report) {
  const Comparison comparison = compare_devices(session, base, second);
  if (!comparison.differences.empty()) {
    const Difference& difference =
        comparison.first_fault ? *comparison.first_fault : comparison.differences.front();
    const int op = difference.op.index;
    report.notes.push_back(cat("second opinion: at op ", op, ", ",
                               op_and_location(session.trace(), op), ", ", difference.message));
  } else if (comparison.symptom.empty()) {
    report.notes.push_back(
        cat("second opinion: the step is finite on ", second.name(),
            " too; that leaves the framework's own kernels and their rounding, a write that was "
            "not recorded, or the hardware that recorded the step"));
  } else {
    report.notes.push_back(cat("second opinion: on ", second.name(), " too, ", comparison.symptom));
  }
}

}  // namespace

void check_on_second_device(Session& session, Replay& base, Report& report) {
  const Trace& trace = session.trace();
  if (report.verdict == Verdict::Clean) {
    return;
  }
  Backend* second = session.second_backend();
  if (second == nullptr) {
    const bool unexplained = report.findings.empty() || blames_kernel(report.findings.front());
    if (unexplained && trace.summary.device.starts_with("cuda")) {
      report.notes.push_back(cat("the step was recorded on ", trace.summary.device,
                                 "; `--compare cuda` on that GPU gives a second opinion"));
    }
    return;
  }
  if (report.findings.empty()) {
    compare_whole_step(session, base, *second, report);
    return;
  }
  const Finding& finding = report.findings.front();
  if (!finding.op || finding.phase == Phase::Input || trace.body(finding.op->index) == nullptr) {
    return;
  }
  const int op = finding.op->index;
  const bool only_on_replay = finding.op->counts.bad() > 0 && was_finite_when_recorded(trace, op);
  try {
    compare_at_finding(session, base, *second, report);
  } catch (const Unavailable&) {
    return;
  }
  // The op may be right on both, and its operands wrong.
  if (only_on_replay && !blames_kernel(report.findings.front())) {
    compare_whole_step(session, base, *second, report);
  }
}

}  // namespace nanhunt
