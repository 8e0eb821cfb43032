#include "proof/all_faults.h"

#include <algorithm>

#include "diagnose/find_fault.h"
#include "proof/birth_proofs.h"
#include "proof/fixes.h"
#include "proof/proof.h"

namespace nanhunt {
namespace {

constexpr size_t kMostFindings = 5;
constexpr int kMostTrials = 12;

// A fault, and its recurrences elsewhere in the step.
struct FaultGroup {
  std::vector<Fault> faults;
  int attempt = 0;  // Which harmless value replaces their bad elements; see make_harmless().
  std::unique_ptr<Replay> found_in;  // Null for the base.
};

// Finds the faults one after another, each in a replay with the earlier ones made harmless.
class FaultSearch {
 public:
  FaultSearch(Session& session, Replay& base, Fault first) : session_(session), base_(base) {
    groups_.emplace_back().faults.push_back(std::move(first));
  }

  std::vector<Finding> findings() {
    const std::string unprovable = groups_.front().faults.front().plan.unprovable;
    const Proof all_gone = unprovable.empty() ? find_all_faults() : Proof{std::nullopt, unprovable};
    std::vector<Finding> all;
    std::vector<const Repair*> cures;
    for (size_t index = 0; index < groups_.size(); ++index) {
      FaultGroup& group = groups_[index];
      Fault& fault = group.faults.front();
      session_.set_task("looking for the origin");
      Finding finding = with_origin(group.found_in ? *group.found_in : base_, fault);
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
        finding.samples_verified = verify_rows(base_, others, fault);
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

  // Blame follows NaN before Inf, so rows where this op gave only Inf are added here.
  static void add_rows_of_recurrences(const FaultGroup& group, Finding& finding) {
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
        if (index != left_out && !make_harmless(base_, fault, groups_[index].attempt, edits)) {
          return std::nullopt;
        }
      }
    }
    return edits;
  }

  // Adds faults until the step ends finite with all of them made harmless, and gives that proof.
  Proof find_all_faults() {
    session_.set_task("confirming");
    for (int trials = 0; limit_.empty(); ++trials) {
      if (trials == kMostTrials) {
        limit_ = cat("the search for further faults stopped after ", kMostTrials, " replays");
        break;
      }
      std::optional<WhatIf> edits = edits_without(kAll);
      if (!edits) {
        const bool is_raising_test =
            base_.trace().is_raising_test(groups_.back().faults.back().event.place.op);
        return {std::nullopt,
                is_raising_test ? "the error is raised outside any op" : "the op is opaque"};
      }
      auto [proof, trial] = prove(base_, {}, std::move(*edits));
      if (proof.holds != false) {
        return proof;
      }
      if (!add_next_fault(std::move(trial)) && ++groups_.back().attempt == kHarmlessValueCount) {
        --groups_.back().attempt;
        break;
      }
    }
    if (meets_other_rank_) {
      return {std::nullopt, "the step also receives NaN or Inf that this trace cannot undo"};
    }
    return limit_.empty() ? Proof{false, ""} : Proof{std::nullopt, limit_};
  }

  // Adds the fault that the trial still has. Gives false if there is no new one, or if the harmless
  // values themselves may have caused it.
  bool add_next_fault(Trial trial) {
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
    const bool is_separate = is_independent(*trial.replay, next->event);
    const auto same = std::ranges::find_if(groups_, [&](const FaultGroup& group) {
      return is_recurrence(group.faults.front(), *next, is_separate);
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
    if (!is_separate) {
      return false;
    }
    if (groups_.size() == kMostFindings) {
      limit_ = cat("the step has more faults than the ", kMostFindings, " that are listed");
      return true;
    }
    FaultGroup& group = groups_.emplace_back();
    group.faults.push_back(std::move(*next));
    group.found_in = std::move(trial.replay);
    return true;
  }

  static bool is_recurrence(const Fault& known, const Fault& other, bool is_separate) {
    // Two kinds of fault only continue a known one. When -Inf - -Inf in a masked row is made
    // harmless, the mask's own -Inf shows next. When one overflow is made harmless, a large value
    // beside it overflows a few ops later. But a forward overflow that does not depend on the
    // known one needs a fix of its own.
    const bool same_mask = known.event.kind == Event::Kind::InfToNan && other.deliberate;
    const bool follows = !is_separate || other.finding.phase != Phase::Forward;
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
  std::vector<FaultGroup> groups_;
  bool meets_other_rank_ = false;
  std::string limit_;  // The one that the search met, if any.
};

}  // namespace

std::vector<Finding> prove_all_faults(Session& session, Replay& base, Fault first) {
  return FaultSearch(session, base, std::move(first)).findings();
}

}  // namespace nanhunt
