#include "report/diff.h"

#include "finding/wording.h"
#include "report/fingerprint.h"

namespace nanhunt {
namespace {

std::string cause_for(DifferenceKind kind) {
  return "different-" + name_in(kDifferenceKindNames, kind);
}

Finding finding_for(const RunDiff& diff, const FirstDifference& first) {
  Finding finding;
  finding.is_difference = true;
  finding.cause = cause_for(first.kind);
  finding.headline = first.headline;
  finding.trace = diff.traces[kB];
  finding.step = diff.steps.back().step;
  finding.rank = diff.rank;
  finding.world_size = diff.world_size;
  finding.tensor = first.kind == DifferenceKind::Input ? first.name : "";
  finding.confirmed = first.confirmed;
  // B is mostly the newer run, so its line is the one to mark.
  for (const size_t side : {kB, kA}) {
    const DifferenceSide& own = first.sides[side];
    const std::string label = cat(kSideNames[side], ": ", own.label);
    if (!own.op || !own.op->location) {
      finding.notes.insert(finding.notes.begin(), label);
    } else if (finding.location) {
      finding.related.push_back({"other-run", *own.op->location, label});
    } else {
      finding.op = own.op;
      finding.phase = own.op->phase;
      finding.location = own.op->location;
      finding.label = label;
    }
  }
  finding.notes.insert(finding.notes.end(), first.notes.begin(), first.notes.end());
  return finding;
}

}  // namespace

std::string conclusion_of(const RunDiff& diff) {
  if (diff.steps.empty()) {
    return diff.why_inconclusive;
  }
  const int64_t last = diff.steps.back().step;
  const bool ends_at_step = diff.steps.back().verdict >= DiffVerdict::Different;
  const Both<std::string>& paths = ends_at_step ? diff.traces : diff.runs;
  const std::string names = cat(" (A: ", paths[kA], ", B: ", paths[kB], ")");
  if (diff.verdict <= DiffVerdict::Rounding) {
    const std::string steps =
        diff.steps.size() == 1 ? cat("step ", last)
        : diff.steps.front().step == last
            ? counted(std::ssize(diff.steps), "step")
            : cat(diff.steps.size(),
                  last - diff.steps.front().step < std::ssize(diff.steps) ? " steps from "
                                                                          : " of the steps from ",
                  diff.steps.front().step, " to ", last);
    return cat(diff.verdict == DiffVerdict::Same ? "the same ops and values in "
                                                 : "only rounding differs in ",
               steps, names);
  }
  if (!ends_at_step) {
    return diff.why_inconclusive + names;
  }
  const auto earlier = std::ssize(diff.steps) - 1;
  const bool has_rounding =
      std::ranges::count(diff.steps, DiffVerdict::Rounding, &ComparedStep::verdict) > 0;
  const std::string before = earlier == 0 ? ""
                                          : cat(", after ", counted(earlier, "step"),
                                                has_rounding   ? " with only rounding"
                                                : earlier == 1 ? " that was the same"
                                                               : " that were the same");
  return diff.first ? cat("the first difference is in step ", last, before, names)
                    : cat("step ", last, " cannot be compared: ", diff.why_inconclusive, names);
}

Report as_report(const RunDiff& diff) {
  Report report;
  report.command = Command::Diff;
  report.verdict_name = name_in(kDiffVerdictNames, diff.verdict);
  report.conclusion = conclusion_of(diff);
  report.verdict = as_verdict(diff.verdict);
  report.trace = diff.traces[kB];
  report.notes = diff.notes;
  if (diff.first) {
    report.findings.push_back(finding_for(diff, *diff.first));
  }
  add_fingerprints(report);
  return report;
}

CausePage page_for_difference(std::string_view cause) {
  const char* summary = cause == cause_for(DifferenceKind::Input)
                            ? "The two runs start this step from another batch, draw or state."
                        : cause == cause_for(DifferenceKind::Graph)
                            ? "The two runs have another op, constant or attribute here."
                            : "The same ops on the same inputs gave another result in each run.";
  return {std::string(cause), summary,
          cat(summary, " Rounding does not explain it. See `man nanhunt-diff`.")};
}

}  // namespace nanhunt
