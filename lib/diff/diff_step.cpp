#include "diff/diff_step.h"

#include "diff/graph_comparison.h"
#include "diff/recorded_results.h"
#include "diff/side_by_side.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

// How far rounding is taken to move the parameters in steps that were not kept, and how far it can.
constexpr double kUsualDrift = 1e-3;
constexpr double kUsualNarrowDrift = 0.05;
constexpr double kMostDrift = 0.5;

bool comes_before(const LocatedDifference& first, const LocatedDifference& second) {
  for (const size_t side : kSides) {
    if (first.ops[side] != kNone && second.ops[side] != kNone) {
      return first.ops[side] < second.ops[side];
    }
  }
  const auto phase_of = [](const LocatedDifference& each) {
    const auto& [a, b] = each.difference.sides;
    return a.op ? a.op->phase : b.op ? b.op->phase : Phase::Optimizer;
  };
  return phase_of(first) < phase_of(second);
}

class StepComparison {
 public:
  StepComparison(StepPair& step, const EarlierSteps& earlier_steps)
      : step_(step),
        earlier_steps_(earlier_steps),
        leaves_(compare_leaves(step, earlier_steps)),
        exact_(compare_outputs(step, Equality::SameOps)),
        numbering_(std::make_shared<Numbering>(exact_.numbering)) {}

  StepDiff run() {
    std::optional<LocatedDifference> found = first_difference();
    result_.side_by_side = [&step = step_, numbering = numbering_,
                            ops = found ? found->ops : Both<int>{kNone, kNone}] {
      return side_by_side(step, *numbering, ops);
    };
    if (found) {
      result_.verdict = DiffVerdict::Different;
      result_.first = std::move(found->difference);
      result_.is_from_peers = found->is_from_peers;
    } else if (!result_.why_inconclusive.empty()) {
      result_.verdict = DiffVerdict::Inconclusive;
    } else if (!has_same_ops() || !leaves_.have_same_bits ||
               !recorded_alike(step_, exact_.numbering)) {
      result_.verdict = DiffVerdict::Rounding;
      if (has_same_ops() && leaves_.have_same_bits) {
        result_.notes.emplace_back(
            "the two runs' kernels differ. A trace holds only the largest magnitude of each "
            "result, so a wrong element below that shows only in the next step");
      }
      // The tensors that tell rounding from a difference are not there.
      if (step_.trace(kA).omits_tensors() || step_.trace(kB).omits_tensors()) {
        result_.verdict = DiffVerdict::Inconclusive;
        result_.why_inconclusive = kOmitsTensors;
      }
    }
    return std::move(result_);
  }

 private:
  bool has_same_ops() const { return exact_.agreement == Agreement::Agrees; }

  std::optional<LocatedDifference> first_difference() {
    if (!leaves_.inputs.empty()) {
      return at_inputs(leaves_.inputs);
    }
    std::optional<LocatedDifference> found;
    if (!has_same_ops() || step_.trace(kA).raised || step_.trace(kB).raised) {
      GraphComparison graphs = compare_graphs(step_);
      *numbering_ = std::move(graphs.numbering);
      found = std::move(graphs.difference);
      result_.why_inconclusive = graphs.why_inconclusive;
    }
    // Nothing after the first difference counts, since it may follow from that.
    const auto consider = [&](std::optional<LocatedDifference> next) {
      if (next && (!found || comes_before(*next, *found))) {
        found = std::move(next);
      }
    };
    if (!leaves_.draws.empty() && !(found && is_at_call_of(*found, leaves_.draws.front()))) {
      consider(at_inputs(leaves_.draws));
    } else {
      consider(
          find_kernel_difference(step_, exact_.numbering, *numbering_, leaves_.have_same_bits));
    }
    consider(find_one_sided_failure(step_, *numbering_));
    if (!found && !leaves_.from_peers.empty()) {
      found = at_peers();
    }
    if (!found && failure_hides_ops()) {
      result_.why_inconclusive =
          "both runs fail here with other ops, and NaN or an error hides what those would give";
    }
    if (!leaves_.after_unseen_steps.empty()) {
      weigh_unseen_steps(found);
    }
    return found;
  }

  // NaN equals NaN whatever made it, and a step that raised has no outputs.
  bool failure_hides_ops() const {
    if (std::ranges::none_of(step_.traces, [](const Trace* trace) {
          return trace->summary.symptom && !trace->summary.handled && !trace->summary.spike;
        })) {
      return false;
    }
    const auto raising_op = [](const Trace& trace) {
      return trace.raised ? trace.site(trace.raised->op).name : "";
    };
    Numbering by_ops(step_, Equality::SameOpsButCasts);
    by_ops.run();
    return raising_op(step_.trace(kA)) != raising_op(step_.trace(kB)) ||
           std::ranges::any_of(kSides, [&](size_t side) {
             for (int value = 0; value < std::ssize(step_.matters[side]); ++value) {
               if (step_.matters[side][value] && !by_ops.is_shared(side, value)) {
                 return true;
               }
             }
             return false;
           });
  }

  // Another dropout rate gives other draws too.
  bool is_at_call_of(const LocatedDifference& found, const LeafGap& draw) const {
    const Trace& trace = step_.trace(kA);
    const int reader = step_.first_reader[kA][draw.ends[kA].value];
    return reader != kNone && found.ops[kA] != kNone && trace.location(reader) != nullptr &&
           trace.location(reader) == trace.location(found.ops[kA]);
  }

  LocatedDifference at_inputs(const std::vector<LeafGap>& gaps) const {
    FirstDifference difference = describe_inputs(step_, gaps);
    const bool are_paired = std::ranges::all_of(gaps, [](const LeafGap& gap) {
      return gap.ends[kA].value != kNone && gap.ends[kB].value != kNone;
    });
    const Agreement agreement = !are_paired ? Agreement::Unknown
                                : has_same_ops()
                                    ? Agreement::Agrees
                                    : compare_outputs(step_, Equality::SameButConstants).agreement;
    difference.confirmed = proof_from(agreement, "with A's inputs in B", kSameOutputs);
    if (!are_paired) {
      difference.confirmed.reason = "a tensor that one run lacks cannot be put into it";
    }
    return {difference, ops_of(difference)};
  }

  LocatedDifference at_peers() const {
    LocatedDifference found = at_inputs(leaves_.from_peers);
    found.difference.kind = DifferenceKind::Input;
    found.difference.headline =
        "the other ranks put other values into `" + found.difference.name + "`";
    found.is_from_peers = true;
    return found;
  }

  // A difference in the ops explains one in the state, and so does rounding, if there is any.
  void weigh_unseen_steps(std::optional<LocatedDifference>& found) {
    const std::vector<LeafGap>& gaps = leaves_.after_unseen_steps;
    const Summary& first = step_.trace(kA).summary;
    const Summary& second = step_.trace(kB).summary;
    const bool rounds = earlier_steps_.has_rounding || !has_same_ops() ||
                        first.device != second.device ||
                        first.framework_version != second.framework_version ||
                        step_.trace(kA).regions.size() != step_.trace(kB).regions.size();
    double drift = step_.drift;
    for (const LeafGap& gap : gaps) {
      const bool is_reset =
          gap.ends[kA].role() == InputRole::Buffer && gap.distance.relative() > kMostDrift;
      drift = is_reset ? std::max(drift, gap.distance.relative()) : drift;
    }
    const std::string apart = cat("after steps that were not compared, the state is apart by ",
                                  number(drift), " of its norm");
    const char* advice = "; record with `--keep-every 1` to check those steps";
    if (found) {
      found->difference.notes.push_back(apart + ", which this may have caused");
    } else if (!rounds || (!earlier_steps_.is_seen && drift > kMostDrift)) {
      found = at_inputs(gaps);
      found->difference.notes.push_back(apart + advice);
    } else if (drift <= (step_.has_narrow_floats ? kUsualNarrowDrift : kUsualDrift)) {
      result_.notes.push_back(cat(
          "state that moved apart a little in steps that were not compared is taken for rounding",
          advice));
    } else if (result_.why_inconclusive.empty()) {
      result_.why_inconclusive = apart + ", which rounding may or may not explain" + advice;
    }
  }

  StepPair& step_;
  const EarlierSteps& earlier_steps_;
  LeafGaps leaves_;
  OutputComparison exact_;
  std::shared_ptr<Numbering> numbering_;  // The most thorough that was made.
  StepDiff result_;
};

}  // namespace

StepDiff diff_step(StepPair& step, const EarlierSteps& earlier_steps) {
  return StepComparison(step, earlier_steps).run();
}

}  // namespace nanhunt
