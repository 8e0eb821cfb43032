#include <algorithm>

#include "bisect/bisect.h"
#include "bisect/compiler_finding.h"
#include "bisect/device_check.h"
#include "diagnose/find_fault.h"
#include "diagnose/warnings.h"
#include "history/history.h"
#include "inspect/profile.h"
#include "proof/birth_proofs.h"
#include "proof/fixes.h"
#include "proof/proof.h"
#include "session/recording_check.h"
#include "session/verdict.h"

namespace nanhunt {
namespace {

constexpr size_t kMostFindings = 5;
constexpr int kMostTrials = 12;

// A fault, with its recurrences elsewhere in the step, and how their elements were made harmless.
struct Group {
  std::vector<Fault> faults;
  int way = 0;
  std::unique_ptr<Replay> found_in;  // Null for the base.
};

// Finds the faults one after another, each in a replay with the earlier ones made harmless.
class Investigation {
 public:
  Investigation(Session& session, Replay& base, Fault first) : session_(session), base_(base) {
    groups_.emplace_back().faults.push_back(std::move(first));
  }

  std::vector<Finding> findings() {
    const std::string unprovable = groups_.front().faults.front().explanation.unprovable;
    const Proof all_gone = unprovable.empty() ? uncover() : Proof{std::nullopt, unprovable};
    std::vector<Finding> all;
    std::vector<const Repair*> cures;
    for (size_t index = 0; index < groups_.size(); ++index) {
      Group& group = groups_[index];
      Fault& fault = group.faults.front();
      session_.set_task("looking for the origin");
      add_origin(group.found_in ? *group.found_in : base_, fault);
      Finding finding = fault.finding;
      if (!limit_.empty()) {
        finding.limits.push_back(limit_);
      }
      const WhatIf others = edits_without(index).value_or(WhatIf{});
      finding.confirmed = all_gone;
      if (all_gone.holds == true && groups_.size() > 1) {
        finding.confirmed = prove(base_, others, *edits_without(kAll)).first;
      }
      session_.set_task("trying repairs");
      if (unprovable.empty()) {
        cures.push_back(add_fixes(base_, others, fault, finding));
      } else {
        finding.fix = untried_fix(base_.trace(), fault, unprovable);
      }
      if (finding.samples && unprovable.empty()) {
        finding.samples_verified = rows_are_guilty(base_, others, fault);
        add_rows_of_recurrences(group, finding);
      }
      all.push_back(std::move(finding));
    }
    if (all.size() > 1) {
      join_patches(base_, cures, all);
    }
    return all;
  }

 private:
  static constexpr size_t kAll = SIZE_MAX;

  // The trail prefers NaN, so it passes over a row in which the same op gave Inf.
  static void add_rows_of_recurrences(const Group& group, Finding& finding) {
    for (const Fault& other : group.faults) {
      const bool same_op = other.event.place.op == group.faults.front().event.place.op;
      if (same_op && other.cause == group.faults.front().cause && other.finding.samples &&
          finding.samples) {
        for (const auto list : {&Samples::places, &Samples::ids}) {
          std::vector<int64_t> both;
          std::ranges::set_union(*finding.samples.*list, *other.finding.samples.*list,
                                 std::back_inserter(both));
          *finding.samples.*list = std::move(both);
        }
      }
    }
  }

  std::optional<WhatIf> edits_without(size_t left_out) {
    WhatIf edits;
    for (size_t index = 0; index < groups_.size(); ++index) {
      for (const Fault& fault : groups_[index].faults) {
        if (index != left_out && !make_harmless(base_, fault, groups_[index].way, edits)) {
          return std::nullopt;
        }
      }
    }
    return edits;
  }

  // Whether a symptom remains once every fault that can be found is harmless.
  Proof uncover() {
    session_.set_task("confirming");
    for (int trials = 0; limit_.empty(); ++trials) {
      if (trials == kMostTrials) {
        limit_ = cat("the search for further faults stopped after ", kMostTrials, " replays");
        break;
      }
      std::optional<WhatIf> edits = edits_without(kAll);
      if (!edits) {
        const bool is_refusal =
            base_.trace().is_refusal(groups_.back().faults.back().event.place.op);
        return {std::nullopt,
                is_refusal ? "the error is raised outside any op" : "the op is opaque"};
      }
      auto [proof, trial] = prove(base_, {}, std::move(*edits));
      if (proof.holds != false) {
        return proof;
      }
      if (!take_in(std::move(trial)) && ++groups_.back().way == kScrubWays) {
        --groups_.back().way;
        break;
      }
    }
    if (meets_other_rank_) {
      return {std::nullopt, "the step also receives NaN or Inf that this trace cannot undo"};
    }
    return limit_.empty() ? Proof{false, ""} : Proof{std::nullopt, limit_};
  }

  // Gives false if what remains may be the doing of the harmless values themselves.
  bool take_in(Trial trial) {
    std::optional<Fault> next;
    try {
      next = find_fault(*trial.replay, *trial.symptom);
    } catch (const Unavailable&) {
      return false;
    }
    if (!next) {
      return false;
    }
    if (next->came_from_another_rank()) {
      meets_other_rank_ = true;
      return false;
    }
    const bool stands_alone = is_independent(*trial.replay, next->event);
    const auto same = std::ranges::find_if(groups_, [&](const Group& group) {
      return is_recurrence(group.faults.front(), *next, stands_alone);
    });
    if (same != groups_.end()) {
      const bool is_new = std::ranges::none_of(same->faults, [&](const Fault& fault) {
        return fault.event.place.op == next->event.place.op &&
               fault.event.value == next->event.value &&
               fault.event.classes() == next->event.classes();
      });
      if (is_new) {
        same->faults.push_back(std::move(*next));
      }
      return is_new;
    }
    if (!stands_alone) {
      return false;
    }
    if (groups_.size() == kMostFindings) {
      limit_ = cat("the step has more faults than the ", kMostFindings, " that are listed");
      return true;
    }
    Group& group = groups_.emplace_back();
    group.faults.push_back(std::move(*next));
    group.found_in = std::move(trial.replay);
    return true;
  }

  static bool is_recurrence(const Fault& known, const Fault& other, bool stands_alone) {
    // What is left of a mask once its NaN is gone, and the next overflow of a value that is too
    // large. A forward overflow that the first plays no part in needs a cure of its own.
    const bool same_mask = known.event.kind == Event::Kind::InfToNan && other.deliberate;
    const bool follows = !stands_alone || other.finding.phase != Phase::Forward;
    if (same_mask || (known.overflowed && other.overflowed && follows &&
                      known.finding.samples == other.finding.samples)) {
      return true;
    }
    const std::optional<Frame>& here = known.finding.location;
    const std::optional<Frame>& there = other.finding.location;
    if (known.cause != other.cause) {
      return false;
    }
    return known.event.kind == Event::Kind::Leaf ||
           (here && there && here->file == there->file && here->line == there->line);
  }

  // Whether the values that the event was born from are those of the unedited step.
  bool is_independent(Replay& changed, const Event& event) {
    const int op = event.place.op;
    if (event.kind == Event::Kind::Leaf || !changed.reads_changed(op)) {
      return true;
    }
    if (event.place.slot == kNone || changed.edits().ops.contains(op)) {
      return false;
    }
    BodyValues now(changed, event.place);
    BodyValues before(base_, event.place);
    const int slot = event.place.slot;
    const Node& node = now.body().node(slot);
    const std::vector<bool> is_gradient = GradientFlow(base_.trace()).slots(op, now.body());
    const Mask element = only(first_marked(event.marks), std::ssize(event.marks));
    try {
      for (size_t arg = 0; arg < node.args.size(); ++arg) {
        const Mask sources = Dependence(now, slot, arg).backward(element);
        for (int64_t at = 0; at < std::ssize(sources) && !is_gradient[node.args[arg]]; ++at) {
          if (sources[at] != 0 &&
              now.arg(slot, arg).complex_at(at) != before.arg(slot, arg).complex_at(at)) {
            return false;
          }
        }
      }
    } catch (const Unavailable&) {
      return false;
    }
    return !std::ranges::all_of(node.args, [&](int arg) { return is_gradient[arg]; }) &&
           !(is_gradient[slot] && info(node.primitive).family == Family::Product);
  }

  Session& session_;
  Replay& base_;
  std::vector<Group> groups_;
  bool meets_other_rank_ = false;
  std::string limit_;  // The one that the search met, if any.
};

Finding without_proof(Replay& base, Fault& fault, const std::string& reason) {
  add_origin(base, fault);
  Finding finding = fault.finding;
  finding.confirmed = {std::nullopt, reason};
  finding.fix = untried_fix(base.trace(), fault, reason);
  // This proof ends at the birth, so a partial trace may have all that it takes.
  if (finding.samples && base.trace().is_partial() && !base.has_work_limit()) {
    finding.samples_verified = rows_are_guilty(base, {}, fault);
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
  options.keep_values = options.poisons_unwritten = true;
  Replay poisoned(trace, session.backend(), options);
  poisoned.run();
  const std::optional<Symptom> symptom = find_symptom(poisoned);
  std::optional<Fault> fault = symptom ? find_fault(poisoned, *symptom) : std::nullopt;
  if (!fault || !is_in_unwritten_leaf(trace, *fault)) {
    return {};
  }
  fault->finding.notes.emplace_back(
      "what that memory held is not in the trace; the replay puts NaN there");
  return Investigation(session, poisoned, std::move(*fault)).findings();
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
      return base.has_run() ? Investigation(session, base, std::move(*fault)).findings()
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
  options.keep_values = true;
  Replay base(trace, session.backend(), options);
  if (session.settings().replay && !trace.is_partial()) {
    base.run();
  }

  Report report;
  report.trace = trace.path;
  report.step = trace.summary.step;
  report.ops = tally_ops(trace);
  report.traces_found = 1;
  report.traces_replayed = base.has_run() ? 1 : 0;
  report.notes = notes_on(trace);
  note_host_runs(session.backend(), report.notes);
  const std::optional<Symptom> symptom = find_symptom(base);
  const Verdict verdict = verdict_of(base, symptom);
  if (verdict == Verdict::Found || (verdict == Verdict::Inconclusive && !symptom)) {
    report.findings = findings_of(session, base, symptom);
  }
  // What a collective brought has no cause in this trace.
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
                      ", but the replay ends finite"));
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
