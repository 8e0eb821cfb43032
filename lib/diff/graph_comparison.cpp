#include "diff/graph_comparison.h"

#include "blame/retention.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

struct ConfirmedFork {
  Fork fork;
  Proof confirmed;
};

// The large scalar that the loss is multiplied with, or kNone.
int loss_scale_of(const Trace& trace) {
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
      if (size >= kLeastLossScale) {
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

class GraphSearch {
 public:
  explicit GraphSearch(const StepPair& step)
      : step_(step), outputs_(compare_outputs(step, Equality::SameInFloat64)) {}

  GraphComparison run() {
    std::optional<LocatedDifference> found = graph_difference();
    outputs_.numbering.drop_tensors();
    return {std::move(outputs_.numbering), std::move(found), why_inconclusive_};
  }

 private:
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

  Proof confirm(const Fork& fork, Equality equality) const {
    std::optional<Substitution> change = substitution_for(step_, fork);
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
        fork.extra ? cat("without this op in ", kSideNames[*fork.extra]) : "with A's value in B",
        is_loss ? "the loss is the same" : kSameOutputs);
  }

  std::optional<ConfirmedFork> locate(Equality equality) const {
    std::optional<ConfirmedFork> best;
    for (const Fork& fork : find_forks(step_, outputs_, is_due_to_scale_)) {
      // Without an output that differs, only one op that gives two results is evidence.
      if (outputs_.agreement != Agreement::Differs && !fork.is_same_op) {
        continue;
      }
      ConfirmedFork next{fork, confirm(fork, equality)};
      if (next.confirmed.holds == true) {
        return next;
      }
      best = best ? best : next;
    }
    return best;
  }

  // If not, one op may have as an exact constant what the other reads from a rounded tensor.
  bool reads_only_shared(const Fork& fork) const {
    return std::ranges::all_of(kSides, [&](size_t side) {
      const Trace& trace = step_.trace(side);
      return std::ranges::all_of(
          trace.operands(trace.producer(fork.values[side])),
          [&](const View& view) { return outputs_.numbering.is_shared(side, view.value); });
    });
  }

  std::optional<LocatedDifference> at_split_batch() {
    if (learns_between_losses(step_.trace(kA)) == learns_between_losses(step_.trace(kB))) {
      return at_output("the runs split their batch differently, so their ops cannot be aligned");
    }
    why_inconclusive_ =
        cat("A's step has ", counted(step_.loss_counts[kA], "loss"), " and B's has ",
            step_.loss_counts[kB],
            ", and one updates its model between them, so it holds several of the other's steps");
    return std::nullopt;
  }

  bool has_rounded_constants() const {
    return std::ranges::any_of(kSides, [&](size_t side) {
      return std::ranges::any_of(step_.bodies[side], &WideBody::has_rounded_constant) ||
             std::ranges::any_of(step_.pairing.unpaired[side], [&](const ValueRef& leaf) {
               return step_.matters[side][leaf.value] &&
                      step_.trace(side).values[leaf.value].dtype == DType::Float32;
             });
    });
  }

  std::optional<LocatedDifference> graph_difference() {
    if (outputs_.agreement == Agreement::Agrees && !step_.trace(kA).raised &&
        !step_.trace(kB).raised) {
      return std::nullopt;
    }
    leave_out_loss_scale();
    std::optional<ConfirmedFork> located = locate(Equality::SameInFloat64);
    const bool is_certain = located && located->fork.is_same_op &&
                            located->confirmed.holds == true && reads_only_shared(located->fork);
    if (outputs_.agreement == Agreement::Differs && !is_certain && has_rounded_constants()) {
      outputs_ = compare_outputs(step_, Equality::SameButConstants, {.ones = ones_});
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
      why_inconclusive_ = outputs_.agreement == Agreement::Unknown ? why_unknown() : "";
      return std::nullopt;
    }
    FirstDifference difference = describe_fork(step_, outputs_.numbering, located->fork);
    difference.confirmed = located->confirmed;
    if (is_due_to_scale_) {
      difference.headline =
          "`" + difference.name + "` reads gradients that one run has not unscaled";
      difference.confirmed = {true, cat("with a loss scale of 1, ", kSameOutputs)};
    }
    const Both<int> ops = ops_of(difference);
    why_inconclusive_ = decision_before(ops);
    if (!why_inconclusive_.empty()) {
      return std::nullopt;
    }
    return LocatedDifference{difference, ops};
  }

  LocatedDifference at_output(const char* reason) const {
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
        return cat("in float64 and from A's leaves, ", op_and_location(step_.trace(side), stop->op),
                   " of ", kSideNames[side], " stops (", stop->message,
                   "); rounding may decide what the program does there");
      }
    }
    return kOmitsTensors;
  }

  // A program that read an integer or a boolean which rounding had changed may have gone another
  // way.
  std::string decision_before(const Both<int>& ops) const {
    const Numbering& numbering = outputs_.numbering;
    const Trace& trace = step_.trace(kA);
    Both<Replay> replays = {Replay(trace, step_.cpu(), {.retention = keep_for_blame}),
                            Replay(step_.trace(kB), step_.cpu(), {.retention = keep_for_blame})};
    for (int op = 0; op < (ops[kA] == kNone ? trace.op_count() : ops[kA]); ++op) {
      for (const View& view : trace.operands(op)) {
        if (trace.site(op).kind != OpKind::Fetch || is_inexact(trace.type(view).dtype)) {
          break;
        }
        const int partner = numbering.counterpart(kA, view.value, kB);
        try {
          if (partner != kNone &&
              distance(replays[kA].buffer(view.value), replays[kB].buffer(partner)).widest) {
            return cat("rounding changes what the program reads at ", op_and_location(trace, op),
                       ", and the runs go different distances after that");
          }
        } catch (const Unavailable&) {
          return "";
        }
      }
    }
    return "";
  }

  const StepPair& step_;
  OutputComparison outputs_;
  Both<int> ones_{kNone, kNone};
  bool is_due_to_scale_ = false;
  std::string why_inconclusive_;
};

}  // namespace

GraphComparison compare_graphs(const StepPair& step) {
  return GraphSearch(step).run();
}

Proof proof_from(Agreement agreement, const std::string& change, const std::string& effect) {
  if (agreement == Agreement::Unknown) {
    return {std::nullopt, change + ", the step cannot be replayed to its end"};
  }
  return agreement == Agreement::Agrees ? Proof{true, change + ", " + effect}
                                        : Proof{false, change + ", a difference remains"};
}

}  // namespace nanhunt
