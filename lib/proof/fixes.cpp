#include "proof/fixes.h"

#include <algorithm>

#include "blame/structure.h"
#include "causes/origins.h"
#include "causes/repairs.h"
#include "graph/chunks.h"
#include "proof/proof.h"

namespace nanhunt {
namespace {

constexpr double kSameLoss = 1e-5;
// A loss is absurd at this many times that of the earlier steps, or at this size without them.
constexpr double kAbsurdFactor = 100;
constexpr double kAbsurdLoss = 1e6;

// How far the repair moved what was healthy at the op in question.
std::string describe_movement(Replay& base, Replay& repaired, int op) {
  const Trace& trace = base.trace();
  if (op == kNone || trace.results(op).empty()) {
    return "";
  }
  const View& view = trace.results(op).front().view;
  double largest = -1;
  for_each_pair(base.read(view), repaired.read(view), [&](double before, double after) {
    if (std::isfinite(before) && std::isfinite(after)) {
      largest = std::max(largest, std::fabs(after - before));
    }
  });
  if (largest < 0) {
    return "";
  }
  return cat("; finite results of ", plain_name(trace, op),
             largest == 0 ? " are unchanged" : " move by at most " + number(largest));
}

bool is_absurd(const Trace& trace, double loss) {
  double usual = 0;
  for (const EarlierStep& step : trace.history) {
    if (step.loss && std::isfinite(*step.loss)) {
      usual = std::max({usual, std::fabs(*step.loss), 1.0});
    }
  }
  return std::fabs(loss) > (usual > 0 ? kAbsurdFactor * usual : kAbsurdLoss);
}

struct RepairCandidate {
  const Repair* repair = nullptr;
  std::optional<Frame> location;
  bool can_cure = true;
};

// What can be done at the origin comes first.
std::vector<RepairCandidate> candidates_for(const Trace& trace, const Fault& fault) {
  const std::optional<OriginExplanation>& at_origin = fault.plan.at_origin;
  const auto placed = [&](const Repair* repair, bool can_cure) {
    const int op = repair->op == kNone ? fault.event.place.op : repair->op;
    RepairCandidate candidate{repair, fault.finding.location, can_cure && !repair->is_stopgap};
    if (repair->op != kNone) {
      candidate.location = summarize(trace, op).location;
    }
    if (repair->replaces_rows) {
      candidate = {repair, std::nullopt, false};
    }
    const bool is_setting = repair->is_global && (!at_origin || at_origin->may_be_widened);
    // The user cannot change one op of a library's model, and its next layer would fail next.
    candidate.can_cure =
        candidate.can_cure && (op == kNone || is_setting || !is_deep_in_library(trace, op));
    return candidate;
  };
  std::vector<RepairCandidate> all;
  if (at_origin) {
    for (const Repair* repair : in_order_of_trial(at_origin->repairs)) {
      all.push_back(placed(repair, true));
    }
  }
  for (const Repair* repair : in_order_of_trial(fault.plan.repairs)) {
    all.push_back(placed(repair, !at_origin || repair->is_exact || at_origin->may_be_guarded ||
                                     (repair->widens && at_origin->may_be_widened)));
  }
  return all;
}

Fix advice_on(const Fault& fault, const std::string& reason) {
  const std::optional<OriginExplanation>& at_origin = fault.plan.at_origin;
  return {.summary = at_origin ? at_origin->advice : fault.finding.advice,
          .verified = {std::nullopt, reason},
          .location = at_origin ? at_origin->origin.location : fault.finding.location};
}

struct RepairOutcome {
  Fix fix;
  bool has_absurd_loss = false;
};

std::optional<RepairOutcome> try_repair(Replay& base, const WhatIf& others,
                                        const RepairCandidate& candidate, int op) {
  const Repair& repair = *candidate.repair;
  WhatIf edits = others;
  Editor editor(base.trace(), edits);
  if (!repair.apply(editor)) {
    return std::nullopt;
  }
  auto [proof, trial] = prove(base, others, std::move(edits));
  Fix fix{.summary = repair.summary,
          .verified = proof,
          .location = candidate.location,
          .edits = repair.edits};
  if (proof.holds != true) {
    fix.effect =
        proof.holds ? "the step still fails: it " + describe(*trial.replay, *trial.symptom) : "";
    return RepairOutcome{fix};
  }
  const std::optional<double> old_loss = loss_of(base);
  const std::optional<double> loss = loss_of(*trial.replay);
  const bool comparable = loss && old_loss && std::isfinite(*old_loss);
  const bool same = comparable && std::fabs(*loss - *old_loss) <= kSameLoss * std::fabs(*old_loss);
  if (repair.must_keep_loss && comparable && !same) {
    return std::nullopt;
  }
  const std::optional<Raised>& raised = base.trace().raised;
  fix.effect = !raised                                    ? "the step ends finite"
               : base.trace().is_raising_test(raised->op) ? "the check now passes"
                                                          : "the op now runs";
  if (loss) {
    fix.effect += same ? " and the loss is unchanged" : ", with loss " + number(*loss);
    fix.effect += comparable && number(*loss) != number(*old_loss) && !same
                      ? " instead of " + number(*old_loss)
                      : "";
  }
  if (!same && !repair.is_exact && trial.replay->edits().leaves.empty()) {
    fix.effect += describe_movement(base, *trial.replay, written_op(base.trace(), op));
  }
  if (!others.ops.empty() || !others.leaves.empty()) {
    fix.effect += " (with the other findings made harmless)";
  }
  return RepairOutcome{fix, loss && !same && is_absurd(base.trace(), *loss)};
}

}  // namespace

const Repair* add_fixes(Replay& base, const WhatIf& others, const Fault& fault, Finding& finding) {
  std::optional<Fix> unverified;
  for (const RepairCandidate& candidate : candidates_for(base.trace(), fault)) {
    if (!candidate.can_cure && finding.stopgap) {
      continue;
    }
    std::optional<RepairOutcome> outcome;
    try {
      outcome = try_repair(base, others, candidate, fault.event.place.op);
    } catch (const Unavailable&) {
      continue;  // The repair needs a value that the failed step never had.
    }
    if (!outcome) {
      continue;
    }
    Fix& fix = outcome->fix;
    // An audit's what-if is extreme on purpose, so a huge loss in a wider type may be right.
    const bool is_true_loss = !finding.trigger.empty() && candidate.repair->widens;
    const bool can_cure = candidate.can_cure && (!outcome->has_absurd_loss || is_true_loss);
    if (fix.verified.holds != true) {
      unverified = can_cure && !unverified ? fix : unverified;
    } else if (can_cure) {
      finding.fix = std::move(fix);
      finding.stopgap.reset();
      // An exact rewrite copes with the same values, so the formula was at fault and not an origin.
      if (candidate.repair->is_exact) {
        finding.origin.reset();
        finding.advice = fault.finding.advice;
      }
      return candidate.repair;
    } else if (!finding.stopgap) {
      fix.edits.clear();
      finding.stopgap = std::move(fix);
    }
  }
  finding.fix = unverified ? *unverified : advice_on(fault, "a replay cannot make this change");
  return nullptr;
}

void join_patches(Replay& base, const std::vector<const Repair*>& cures,
                  std::vector<Finding>& findings) {
  WhatIf edits;
  Editor editor(base.trace(), edits);
  std::vector<SourceEdit> joined;
  bool is_cured = false;
  try {
    for (const Repair* cure : cures) {
      if (cure == nullptr || cure->edits.empty() || !cure->apply(editor)) {
        break;
      }
      joined.insert(joined.end(), cure->edits.begin(), cure->edits.end());
      if ((is_cured = prove(base, {}, edits).first.holds == true)) {
        break;
      }
    }
  } catch (const Unavailable&) {
    is_cured = false;
  }
  for (Finding& finding : findings) {
    finding.fix.edits.clear();
  }
  if (is_cured) {
    findings.front().fix.edits = std::move(joined);
  }
}

Fix untried_fix(const Trace& trace, const Fault& fault, const std::string& reason) {
  const std::vector<RepairCandidate> all = candidates_for(trace, fault);
  const auto cure = std::ranges::find_if(all, &RepairCandidate::can_cure);
  if (cure == all.end()) {
    return advice_on(fault, reason);
  }
  return {.summary = cure->repair->summary,
          .verified = {std::nullopt, reason},
          .location = cure->location};
}

}  // namespace nanhunt
