#include "diff/diff_step.h"

#include "diff/describe.h"
#include "diff/recorded.h"
#include "diff/side_by_side.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr const char* kSameOutputs = "the step's outputs are the same";

// How far rounding is taken to move the parameters in steps that were not kept, and how far it can.
constexpr double kUsualDrift = 1e-3;
constexpr double kUsualNarrowDrift = 0.05;
constexpr double kMostDrift = 0.5;

struct Located {
  Parting parting;
  Proof confirmed;
};

bool comes_before(const PlacedDifference& first, const PlacedDifference& second) {
  for (const size_t side : kSides) {
    if (first.ops[side] != kNone && second.ops[side] != kNone) {
      return first.ops[side] < second.ops[side];
    }
  }
  const auto phase_of = [](const PlacedDifference& each) {
    const auto& [a, b] = each.difference.sides;
    return a.op ? a.op->phase : b.op ? b.op->phase : Phase::Optimizer;
  };
  return phase_of(first) < phase_of(second);
}

// The large scalar that the loss is multiplied with, or kNone.
int loss_scale_of(const Trace& trace) {
  constexpr double kLeastScale = 32;
  const auto loss = std::ranges::find(trace.outputs, OutputRole::Loss, &Output::role);
  for (int op = 0; op < trace.op_count() && loss != trace.outputs.end(); ++op) {
    const std::span<const View> operands = trace.operands(op);
    if (operands.size() == 2 && operands[0].value == loss->view.value &&
        trace.values[operands[1].value].size == 1) {
      const int value = operands[1].value;
      const Tensor stored = contents_of(trace, {value});
      const double size = stored ? stored.at(0)
                          : trace.is_leaf(value)
                              ? 0
                              : trace.result_of(value).recorded.value_or(Counts{}).max_abs;
      if (size >= kLeastScale) {
        return value;
      }
    }
  }
  return kNone;
}

// Whether a loss is computed from an earlier backward pass.
bool learns_between_losses(const Trace& trace) {
  std::vector<bool> follows_backward(trace.values.size());
  for (int op = 0; op < trace.op_count(); ++op) {
    bool follows = trace.site(op).phase >= Phase::Backward;
    trace.for_each_read(op, [&](int value) { follows = follows || follows_backward[value]; });
    for (const Result& result : trace.results(op)) {
      follows_backward[result.view.value] = follows;
    }
  }
  return std::ranges::any_of(trace.outputs, [&](const Output& output) {
    return output.role == OutputRole::Loss && follows_backward[output.view.value];
  });
}

class StepComparison {
 public:
  StepComparison(StepPair& step, const Past& past)
      : step_(step),
        past_(past),
        leaves_(compare_leaves(step, past)),
        exact_(compare_outputs(step, Equality::SameOps)),
        outputs_(exact_) {}

  StepDiff run() {
    std::optional<PlacedDifference> found = first_difference();
    result_.side_by_side = [&step = step_,
                            numbering = std::make_shared<Numbering>(std::move(outputs_.numbering)),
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
      // The tensors that tell rounding from a difference are not there.
      if (step_.trace(kA).omits_tensors() || step_.trace(kB).omits_tensors()) {
        result_.verdict = DiffVerdict::Inconclusive;
        result_.why_inconclusive = why_unknown();
      }
    }
    return std::move(result_);
  }

 private:
  bool has_same_ops() const { return exact_.agreement == Agreement::Agrees; }

  std::optional<PlacedDifference> first_difference() {
    if (!leaves_.inputs.empty()) {
      return at_inputs(leaves_.inputs);
    }
    compare_graphs(Equality::SameInFloat64);
    std::optional<PlacedDifference> found = graph_difference();
    // Nothing after the first difference counts, since it may follow from that.
    const auto consider = [&](std::optional<PlacedDifference> next) {
      if (next && (!found || comes_before(*next, *found))) {
        found = std::move(next);
      }
    };
    if (!leaves_.draws.empty() && !(found && is_at_call_of(*found, leaves_.draws.front()))) {
      consider(at_inputs(leaves_.draws));
    } else {
      consider(find_kernel_difference(step_, exact_.numbering, outputs_.numbering,
                                      leaves_.have_same_bits));
    }
    consider(find_lone_failure(step_, outputs_.numbering));
    if (!found && !leaves_.from_peers.empty()) {
      found = at_peers();
    }
    if (!leaves_.after_unseen_steps.empty()) {
      weigh_unseen_steps(found);
    }
    return found;
  }

  void compare_graphs(Equality equality) {
    if (!has_same_ops() || step_.trace(kA).raised || step_.trace(kB).raised) {
      outputs_ = compare_outputs(step_, equality, {.ones = ones_});
    }
  }

  // Where only one run scales its loss, no value of the backward pass is shared. So look for the
  // place without the scale, unless the difference goes with it.
  void leave_out_loss_scale() {
    const Both<int> scales = {loss_scale_of(step_.trace(kA)), loss_scale_of(step_.trace(kB))};
    if (outputs_.agreement != Agreement::Differs ||
        (scales[kA] == kNone) == (scales[kB] == kNone) ||
        step_.pairing.outputs[outputs_.differing.front()].role == OutputRole::Loss) {
      return;
    }
    OutputComparison unscaled = compare_outputs(step_, Equality::SameInFloat64, {.ones = scales});
    is_due_to_scale_ = unscaled.agreement == Agreement::Agrees;
    if (unscaled.agreement == Agreement::Differs) {
      outputs_ = std::move(unscaled);
      ones_ = scales;
    }
  }

  // Another dropout rate gives other draws too.
  bool is_at_call_of(const PlacedDifference& found, const LeafGap& draw) const {
    const Trace& trace = step_.trace(kA);
    const int reader = step_.first_reader[kA][draw.ends[kA].value];
    return reader != kNone && found.ops[kA] != kNone && trace.location(reader) != nullptr &&
           trace.location(reader) == trace.location(found.ops[kA]);
  }

  static Both<int> ops_of(const FirstDifference& difference) {
    const auto index = [](const DifferenceSide& side) { return side.op ? side.op->index : kNone; };
    return {index(difference.sides[kA]), index(difference.sides[kB])};
  }

  PlacedDifference at_inputs(const std::vector<LeafGap>& gaps) const {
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

  PlacedDifference at_peers() const {
    PlacedDifference found = at_inputs(leaves_.from_peers);
    found.difference.kind = DifferenceKind::Input;
    found.difference.headline =
        "the other ranks put other values into `" + found.difference.name + "`";
    found.is_from_peers = true;
    return found;
  }

  static Proof proof_from(Agreement agreement, const std::string& change,
                          const std::string& effect) {
    if (agreement == Agreement::Unknown) {
      return {std::nullopt, change + ", the step cannot be replayed to its end"};
    }
    return agreement == Agreement::Agrees ? Proof{true, change + ", " + effect}
                                          : Proof{false, change + ", a difference remains"};
  }

  Proof confirm(const Parting& parting, Equality equality) const {
    std::optional<Substitution> change = substitution_for(step_, parting);
    if (!change || outputs_.differing.empty()) {
      return {std::nullopt, "neither op's result can stand in for the other's"};
    }
    change->ones = ones_;
    // The gradient ops differ as their forward op does, so only the loss can tell.
    const size_t first = outputs_.differing.front();
    const bool is_loss = step_.pairing.outputs[first].role == OutputRole::Loss;
    return proof_from(
        compare_outputs(step_, equality, *change, is_loss ? std::optional(first) : std::nullopt,
                        &outputs_.numbering)
            .agreement,
        parting.extra ? cat("without this op in ", kSideNames[*parting.extra])
                      : "with A's value in B",
        is_loss ? "the loss is the same" : kSameOutputs);
  }

  std::optional<Located> locate(Equality equality) const {
    std::optional<Located> best;
    for (const Parting& parting : find_partings(step_, outputs_, is_due_to_scale_)) {
      // Without an output that differs, only one op that gives two results is evidence.
      if (outputs_.agreement != Agreement::Differs && !parting.is_same_op) {
        continue;
      }
      Located next{parting, confirm(parting, equality)};
      if (next.confirmed.holds == true) {
        return next;
      }
      best = best ? best : next;
    }
    return best;
  }

  // Else one op may have as a constant what the other reads as a rounded tensor.
  bool reads_only_shared(const Parting& parting) const {
    return std::ranges::all_of(kSides, [&](size_t side) {
      const Trace& trace = step_.trace(side);
      return std::ranges::all_of(
          trace.operands(trace.producer(parting.values[side])),
          [&](const View& view) { return outputs_.numbering.is_shared(side, view.value); });
    });
  }

  

  std::optional<PlacedDifference> at_split_batch() {
    if (learns_between_losses(step_.trace(kA)) == learns_between_losses(step_.trace(kB))) {
      return at_output("the runs split their batch differently, so their ops cannot be aligned");
    }
    result_.why_inconclusive =
        cat("A's step has ", counted(step_.loss_counts[kA], "loss"), " and B's has ",
            step_.loss_counts[kB],
            ", and one updates its model between them, so it holds several of the other's steps");
    return std::nullopt;
  }

  bool has_rounded_constants() const {
    return std::ranges::any_of(kSides, [&](size_t side) {
      return std::ranges::any_of(step_.bodies[side], &WideBody::has_rounded_constant) ||
             std::ranges::any_of(step_.pairing.unpaired[side], [&](const Endpoint& leaf) {
               return step_.matters[side][leaf.value] &&
                      step_.trace(side).values[leaf.value].dtype == DType::Float32;
             });
    });
  }

  std::optional<PlacedDifference> graph_difference() {
    if (outputs_.agreement == Agreement::Agrees && !step_.trace(kA).raised &&
        !step_.trace(kB).raised) {
      return std::nullopt;
    }
    leave_out_loss_scale();
    std::optional<Located> located = locate(Equality::SameInFloat64);
    const bool is_certain = located && located->parting.is_same_op &&
                            located->confirmed.holds == true && reads_only_shared(located->parting);
    if (outputs_.agreement == Agreement::Differs && !is_certain && has_rounded_constants()) {
      compare_graphs(Equality::SameButConstants);
      if (outputs_.agreement == Agreement::Agrees) {
        return std::nullopt;
      }
      located = locate(Equality::SameButConstants);
    }
    if (outputs_.agreement == Agreement::Differs && step_.splits_batch()) {
      return at_split_batch();
    }
    if (!located) {
      if (outputs_.agreement == Agreement::Differs) {
        return at_output(
            "both runs compute it, but they give out different values or views of them");
      }
      result_.why_inconclusive = outputs_.agreement == Agreement::Unknown ? why_unknown() : "";
      return std::nullopt;
    }
    FirstDifference difference = describe_parting(step_, outputs_.numbering, located->parting);
    difference.confirmed = located->confirmed;
    if (is_due_to_scale_) {
      difference.headline =
          "`" + difference.name + "` reads gradients that one run has not unscaled";
      difference.confirmed = {true, cat("with a loss scale of 1, ", kSameOutputs)};
    }
    const Both<int> ops = ops_of(difference);
    result_.why_inconclusive = decision_before(ops);
    if (!result_.why_inconclusive.empty()) {
      return std::nullopt;
    }
    return PlacedDifference{difference, ops};
  }

  PlacedDifference at_output(const char* reason) const {
    const OutputPair& output = step_.pairing.outputs[outputs_.differing.front()];
    FirstDifference difference{.name = output.name,
                               .headline = "`" + output.name + "` differs",
                               .confirmed = {std::nullopt, reason}};
    for (const size_t side : kSides) {
      const Trace& trace = step_.trace(side);
      const auto loss = std::ranges::find(trace.outputs, OutputRole::Loss, &Output::role);
      const bool at_loss = step_.splits_batch() && loss != trace.outputs.end();
      const int op = trace.producer(at_loss ? loss->view.value : output.ends[side].value);
      difference.sides[side].label =
          at_loss ? cat("has ", counted(step_.loss_counts[side], "loss"), " in this step")
                  : "gives it";
      if (op != kNone) {
        difference.sides[side].op = summarize(trace, op);
      }
    }
    return {difference, ops_of(difference)};
  }

  std::string why_unknown() const {
    for (const size_t side : kSides) {
      if (const std::optional<Stop>& stop = outputs_.numbering.stop(side)) {
        return cat("in float64 and from A's leaves, ", op_and_place(step_.trace(side), stop->op),
                   " of ", kSideNames[side], " stops (", stop->message,
                   "); rounding may decide what the program does there");
      }
    }
    return "a trace omits tensors to stay within max_trace_bytes, and what it holds shows no "
           "difference";
  }

  // A program that read an integer or a boolean which rounding had changed may have gone another
  // way.
  std::string decision_before(const Both<int>& ops) const {
    const Numbering& numbering = outputs_.numbering;
    const Trace& trace = step_.trace(kA);
    Both<Replay> replays = {Replay(trace, step_.cpu(), {.keep_values = true}),
                            Replay(step_.trace(kB), step_.cpu(), {.keep_values = true})};
    for (int op = 0; op < (ops[kA] == kNone ? trace.op_count() : ops[kA]); ++op) {
      for (const View& view : trace.operands(op)) {
        if (trace.site(op).kind != OpKind::Fetch || is_inexact(trace.type(view).dtype)) {
          break;
        }
        const int twin = numbering.counterpart(kA, view.value, kB);
        try {
          if (twin != kNone &&
              distance(replays[kA].buffer(view.value), replays[kB].buffer(twin)).widest) {
            return cat("rounding changes what the program reads at ", op_and_place(trace, op),
                       ", and the runs go different ways after that");
          }
        } catch (const Unavailable&) {
          return "";
        }
      }
    }
    return "";
  }

  // A difference in the ops explains one in the state, and so does rounding, if there is any.
  void weigh_unseen_steps(std::optional<PlacedDifference>& found) {
    const std::vector<LeafGap>& gaps = leaves_.after_unseen_steps;
    const Summary& first = step_.trace(kA).summary;
    const Summary& second = step_.trace(kB).summary;
    const bool rounds = past_.has_rounding || !has_same_ops() || first.device != second.device ||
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
    } else if (!rounds || (!past_.is_seen && drift > kMostDrift)) {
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
  const Past& past_;
  LeafGaps leaves_;
  OutputComparison exact_;
  OutputComparison outputs_;
  Both<int> ones_{kNone, kNone};
  bool is_due_to_scale_ = false;
  StepDiff result_;
};

}  // namespace

StepDiff diff_step(StepPair& step, const Past& past) {
  return StepComparison(step, past).run();
}

}  // namespace nanhunt
