#include "diff/describe.h"

#include <iomanip>
#include <utility>

#include "blame/retention.h"
#include "finding/wording.h"
#include "kernels/run_in_blocks.h"

namespace nanhunt {
namespace {

std::string in_backticks(const std::string& name) {
  return "`" + name + "`";
}

// With as many digits as tell them apart.
Both<std::string> distinct_texts(double first, double second) {
  Both<std::string> texts = {number(first), number(second)};
  for (int digits = 5; texts[kA] == texts[kB] && digits <= 17 && first != second; ++digits) {
    texts = {cat(std::setprecision(digits), first), cat(std::setprecision(digits), second)};
  }
  return texts;
}

void set_ops(const StepPair& step, const Both<int>& ops, FirstDifference& difference) {
  for (const size_t side : {kB, kA}) {
    if (ops[side] != kNone) {
      difference.sides[side].op = summarize(step.trace(side), ops[side]);
      difference.name = step.trace(side).site(ops[side]).name;
    }
  }
}

// Ends each side's label with its verb and its value.
void add_values(FirstDifference& difference, const Both<const char*>& verbs, const Gap& gap,
                const Shape& shape) {
  const Both<std::string> texts = distinct_texts(gap.first, gap.second);
  difference.element = unravel(gap.position, shape);
  const std::string place =
      element_count(shape) == 1 ? "" : " at " + to_string(*difference.element);
  for (const size_t side : kSides) {
    difference.sides[side].value = side == kA ? gap.first : gap.second;
    difference.sides[side].label += cat(" ", verbs[side], " ", texts[side], place);
  }
}

std::string call_of(const Trace& trace, int op) {
  const Site& site = trace.site(op);
  return in_backticks(site.name + (site.arguments.empty() ? "" : "(" + site.arguments + ")"));
}

std::string name_of_leaf(const ValueRef& leaf) {
  return leaf.input == nullptr ? "a constant tensor" : in_backticks(leaf.input->name);
}

// With its axes of size 1.
Shape shape_of(const StepPair& step, const ValueRef& leaf) {
  for (const Trace* trace : step.traces) {
    if (std::ranges::any_of(trace->inputs,
                            [&](const Input& input) { return &input == leaf.input; })) {
      return trace->type(leaf.input->view).shape;
    }
  }
  return leaf.layout.shape;
}

void add_settings(const StepPair& step, FirstDifference& difference) {
  const std::vector<Setting>& theirs = step.trace(kB).settings;
  std::unordered_map<std::string, int> seen;
  bool is_first = true;
  for (const Setting& own : step.trace(kA).settings) {
    int skipped = seen[own.name]++;
    const auto found = std::ranges::find_if(
        theirs, [&](const Setting& each) { return each.name == own.name && skipped-- == 0; });
    // A rate that is read off a graph may be some other factor.
    if (found != theirs.end() && own.value >= 0 && found->value >= 0 &&
        round_to(DType::Float32, found->value) != round_to(DType::Float32, own.value)) {
      const Both<std::string> texts = distinct_texts(own.value, found->value);
      const std::string sentence =
          cat("the optimizer's `", own.name, "` is ", texts[kA], " in A and ", texts[kB], " in B");
      if (std::exchange(is_first, false)) {
        difference.headline = sentence;
      } else if (sentence != difference.headline &&
                 std::ranges::count(difference.notes, sentence) == 0) {
        difference.notes.push_back(sentence);
      }
    }
  }
}

std::vector<double> constants_of(const StepPair& step, size_t side, int op) {
  std::vector<double> values;
  if (const WideBody* wide = step.wide_body(side, op)) {
    for (const Node& node : wide->body.nodes()) {
      if (node.primitive == Primitive::Constant && !std::isnan(node.value.real())) {
        values.push_back(node.value.real());
      }
    }
  }
  return values;
}

// What sets two ops of one name apart; it adds to their labels what their calls do not show.
std::string contrast(const StepPair& step, const Numbering& numbering, const Both<int>& ops,
                     FirstDifference& difference) {
  const Trace& first = step.trace(kA);
  const Trace& second = step.trace(kB);
  if (first.site(ops[kA]).arguments != second.site(ops[kB]).arguments) {
    return "has other arguments";
  }
  const Both<std::vector<double>> constants = {constants_of(step, kA, ops[kA]),
                                               constants_of(step, kB, ops[kB])};
  const auto [left, right] = std::ranges::mismatch(constants[kA], constants[kB]);
  if (constants[kA].size() == constants[kB].size() && left != constants[kA].end()) {
    const Both<std::string> texts = distinct_texts(*left, *right);
    for (const size_t side : kSides) {
      difference.sides[side].label += " with the constant " + texts[side];
    }
    return "has another constant";
  }
  const size_t count = std::min(first.operands(ops[kA]).size(), second.operands(ops[kB]).size());
  for (size_t i = 0; i < count; ++i) {
    const Both<View> views = {first.operands(ops[kA])[i], second.operands(ops[kB])[i]};
    if (numbering.group(kA, views[kA].value) != numbering.group(kB, views[kB].value)) {
      return "reads another tensor";
    }
    if (signature_of(first.layout(views[kA])) != signature_of(second.layout(views[kB]))) {
      for (const size_t side : kSides) {
        const Layout layout = step.trace(side).layout(views[side]);
        difference.notes.push_back(cat(
            "in ", kSideNames[side], ", operand ", i, " has the shape ", to_string(layout.shape),
            ", the strides ", to_string(layout.strides), " and the offset ", layout.offset));
      }
      const auto repeats = [](const Layout& layout) {
        return without_repeats(layout).size() < layout.size();
      };
      return repeats(first.layout(views[kA])) != repeats(second.layout(views[kB]))
                 ? "broadcasts a tensor in only one run"
                 : "reads another slice, transpose or reshape of a tensor";
    }
  }
  return "computes something else";
}

// The results of a fork in float64. What the ops share, they take from A's replay.
class ForkValues {
 public:
  ForkValues(const StepPair& step, const Numbering& numbering)
      : step_(step),
        numbering_(numbering),
        replays_{Replay(step.trace(kA), step.cpu(), {.retention = keep_for_blame}),
                 Replay(step.trace(kB), step.cpu(), {.retention = keep_for_blame})} {}

  Tensor result(size_t side, int value) {
    const Trace& trace = step_.trace(side);
    const int op = trace.producer(value);
    const WideBody* wide = step_.wide_body(side, op);
    if (wide == nullptr) {
      return replays_[side].read(trace.result_of(value).view);
    }
    std::vector<Tensor> results;
    for (const int slot : wide->body.outputs()) {
      results.push_back(
          step_.cpu().allocate(wide->body.type(slot).dtype, wide->body.type(slot).shape));
    }
    const auto buffer_of = [&](int operand) { return buffer(side, operand); };
    run_in_blocks(step_.cpu(), wide->body,
                  operands_for(step_.cpu(), trace, op, wide->body, buffer_of), results);
    return results[trace.result_index(value)];
  }

  Tensor first_operand(size_t side, int op) {
    const View& view = step_.trace(side).operands(op)[0];
    return buffer(side, view.value).with_layout(step_.trace(side).layout(view));
  }

 private:
  Tensor buffer(size_t side, int value) {
    const int in_a = numbering_.counterpart(side, value, kA);
    if (step_.completed_leaves.contains(in_a)) {
      return step_.completed_leaves.at(in_a);
    }
    return in_a == kNone ? replays_[side].buffer(value) : replays_[kA].buffer(in_a);
  }

  const StepPair& step_;
  const Numbering& numbering_;
  Both<Replay> replays_;
};

void add_results(const StepPair& step, const Numbering& numbering, const Fork& fork,
                 FirstDifference& difference) {
  ForkValues values(step, numbering);
  Both<Tensor> results;
  try {
    if (fork.extra) {
      const size_t side = *fork.extra;
      if (!substitution_for(step, fork)) {
        return;
      }
      results[side] = values.result(side, fork.values[side]);
      results[other(side)] =
          values.first_operand(side, step.trace(side).producer(fork.values[side]));
    } else {
      results = {values.result(kA, fork.values[kA]), values.result(kB, fork.values[kB])};
    }
  } catch (const Unavailable&) {
    return;
  } catch (const KernelFault&) {
    return;
  }
  if (results[kA].shape() != results[kB].shape() ||
      is_complex(results[kA].dtype) != is_complex(results[kB].dtype)) {
    for (const size_t side : kSides) {
      difference.sides[side].label +=
          fork.extra ? "" : " gives a result of the shape " + to_string(results[side].shape());
    }
  } else if (const Distance apart = distance(results[kA], results[kB]); apart.widest) {
    add_values(difference,
               {fork.extra == kB ? "with" : "gives", fork.extra == kA ? "with" : "gives"},
               *apart.widest, results[kA].shape());
  }
}

// As it was paired, or else alone.
ValueRef leaf_at(const StepPair& step, size_t side, int value) {
  for (const Both<ValueRef>& pair : step.pairing.leaves) {
    if (pair[side].value == value) {
      return pair[side];
    }
  }
  const auto found = std::ranges::find(step.pairing.unpaired[side], value, &ValueRef::value);
  return found == step.pairing.unpaired[side].end() ? ValueRef{value} : *found;
}

FirstDifference describe_leaves(const StepPair& step, const Fork& fork) {
  LeafGap gap;
  Both<Tensor> contents;
  for (const size_t side : kSides) {
    if (const int value = fork.values[side]; value != kNone && step.trace(side).is_leaf(value)) {
      gap.ends[side] = leaf_at(step, side, value);
      contents[side] = contents_of(step.trace(side), gap.ends[side]);
    }
  }
  // What an op has put in the place of some state is that state.
  for (const size_t side : kSides) {
    const ValueRef& theirs = gap.ends[other(side)];
    const int value = fork.values[side];
    if (is_state(theirs.role()) && value != kNone && gap.ends[side].input == nullptr &&
        step.trace(side).values[value].size == step.trace(other(side)).values[theirs.value].size) {
      gap.ends[side] = {value, theirs.layout, theirs.input};
      gap.was_changed[side] = true;
      contents[side] =
          Replay(step.trace(side), step.cpu(), {}).buffer(value).with_layout(theirs.layout);
    }
  }
  if (contents[kA] && contents[kB] && contents[kA].shape() == contents[kB].shape() &&
      is_complex(contents[kA].dtype) == is_complex(contents[kB].dtype)) {
    gap.distance = distance(contents[kA], contents[kB]);
  }
  FirstDifference difference = describe_inputs(step, {&gap, 1});
  for (const size_t side : kSides) {
    if (const int value = fork.values[side]; value != kNone && !step.trace(side).is_leaf(value)) {
      const int op = step.trace(side).producer(value);
      DifferenceSide& own = difference.sides[side];
      own.op = summarize(step.trace(side), op);
      own.label = gap.ends[side].value == kNone
                      ? "has no such tensor, and comes to " + call_of(step.trace(side), op)
                      : cat("after ", call_of(step.trace(side), op), ", ", own.label);
    }
  }
  return difference;
}

}  // namespace

Both<int> ops_of(const FirstDifference& difference) {
  const auto index = [](const DifferenceSide& side) { return side.op ? side.op->index : kNone; };
  return {index(difference.sides[kA]), index(difference.sides[kB])};
}

FirstDifference describe_inputs(const StepPair& step, std::span<const LeafGap> gaps) {
  const LeafGap& gap = gaps.front();
  const size_t owner = gap.ends[kA].value == kNone ? kB : kA;
  const bool is_alone = gap.ends[other(owner)].value == kNone;
  FirstDifference difference{.kind = DifferenceKind::Input};
  Both<int> readers = {kNone, kNone};
  for (const size_t side : kSides) {
    const ValueRef& leaf = gap.ends[side];
    DifferenceSide& own = difference.sides[side];
    own.label = leaf.value == kNone ? "has no such tensor" : name_of_leaf(leaf);
    own.input = leaf.input == nullptr ? "" : leaf.input->name;
    readers[side] = leaf.value == kNone ? kNone : step.first_reader[side][leaf.value];
    if (leaf.value != kNone && !gap.distance.widest) {
      own.label += " has the shape " + to_string(shape_of(step, leaf));
    }
    if (gap.was_changed[side]) {
      difference.notes.push_back(
          cat("in ", kSideNames[side],
              " it is not what the step before left, so something changed it between the steps"));
    }
  }
  set_ops(step, readers, difference);
  const ValueRef& leaf = gap.ends[owner];
  if (gap.distance.widest) {
    add_values(difference, {"holds", "holds"}, *gap.distance.widest, shape_of(step, leaf));
  }

  const std::string subject = leaf.role() == InputRole::Random
                                  ? "the random draw " + name_of_leaf(leaf)
                                  : name_of_leaf(leaf);
  difference.headline =
      is_alone ? cat("only ", kSideNames[owner], " has ", subject) : subject + " differs";
  if (leaf.input == nullptr) {
    difference.kind = DifferenceKind::Graph;
  } else {
    difference.name = leaf.input->name;
  }
  std::vector<std::string> others;
  for (const LeafGap& more : gaps.subspan(1)) {
    const size_t side = more.ends[kA].value == kNone ? kB : kA;
    const bool is_lone = more.ends[other(side)].value == kNone;
    others.push_back(name_of_leaf(more.ends[side]) +
                     (is_lone ? cat(" (only in ", kSideNames[side], ")") : ""));
  }
  if (!others.empty()) {
    difference.notes.push_back(
        cat(listed(others, 3), others.size() == 1 ? " differs" : " differ", " too"));
  }
  return difference;
}

FirstDifference describe_fork(const StepPair& step, const Numbering& numbering, const Fork& fork) {
  Both<int> ops = {kNone, kNone};
  FirstDifference difference;
  for (const size_t side : kSides) {
    const int value = fork.values[side];
    if (value != kNone && step.trace(side).is_leaf(value)) {
      return describe_leaves(step, fork);
    }
    ops[side] = value == kNone ? kNone : step.trace(side).producer(value);
    difference.sides[side].label =
        value == kNone ? "has no such op" : call_of(step.trace(side), ops[side]);
  }
  set_ops(step, ops, difference);
  const bool has_both = ops[kA] != kNone && ops[kB] != kNone;
  if (!has_both || fork.extra) {
    const size_t side = fork.extra.value_or(ops[kA] == kNone ? kB : kA);
    difference.name = step.trace(side).site(ops[side]).name;
    difference.headline =
        cat("only ", kSideNames[side], " has this ", in_backticks(difference.name));

  } else if (fork.is_same_op) {
    difference.headline =
        cat(in_backticks(difference.name), " ", contrast(step, numbering, ops, difference));
  } else {
    difference.headline = cat("A has ", in_backticks(difference.name), " where B has ",
                              in_backticks(step.trace(kB).site(ops[kB]).name));
  }
  if (fork.extra) {
    difference.sides[other(*fork.extra)].label.insert(0, "goes straight on to ");
  }
  if (has_both) {
    add_results(step, numbering, fork, difference);
  }
  if (std::ranges::any_of(difference.sides, [](const DifferenceSide& own) {
        return own.op && own.op->phase == Phase::Optimizer;
      })) {
    add_settings(step, difference);
  }
  return difference;
}

FirstDifference describe_stored(const StepPair& step, const Both<int>& ops, const Gap& gap,
                                const Shape& shape) {
  const Site& site = step.trace(kA).site(ops[kA]);
  FirstDifference difference{.kind = DifferenceKind::Kernel};
  set_ops(step, ops, difference);
  difference.headline = in_backticks(site.name) + " gives another result from the same operands";
  if (site.arguments != step.trace(kB).site(ops[kB]).arguments) {
    difference.kind = DifferenceKind::Graph;
    difference.headline = in_backticks(site.name) + " has other arguments";
  } else if (site.kind == OpKind::External) {
    difference.kind = DifferenceKind::Input;
    difference.headline = "code outside the framework wrote other values";
  }
  for (const size_t side : kSides) {
    difference.sides[side].label = call_of(step.trace(side), ops[side]);
  }
  add_values(difference, {"gave", "gave"}, gap, shape);
  difference.confirmed.reason = "the traces hold only this op's results, so it cannot be replayed";
  return difference;
}

FirstDifference describe_kernel(const StepPair& step, const Both<int>& ops,
                                const Both<double>& recorded, double replayed,
                                std::optional<size_t> suspect) {
  FirstDifference difference{.kind = DifferenceKind::Kernel};
  set_ops(step, ops, difference);
  difference.headline =
      in_backticks(difference.name) + " is the first op seen to give another result";
  difference.notes.emplace_back(
      "a trace holds only the largest magnitude of each result, so the fault may lie in the "
      "smaller elements of an earlier op");
  const Both<std::string> texts = distinct_texts(recorded[kA], recorded[kB]);
  for (const size_t side : kSides) {
    difference.sides[side].value = recorded[side];
    difference.sides[side].label =
        cat(call_of(step.trace(side), ops[side]), " gave magnitudes up to ", texts[side]);
  }
  const std::string seen =
      cat("a replay gives up to ", distinct_texts(replayed, recorded[suspect.value_or(kA)])[0]);
  difference.confirmed =
      suspect ? Proof{true, cat(seen, ", so suspect the kernel in ", kSideNames[*suspect])}
              : Proof{std::nullopt, seen + ", which is unlike both"};
  return difference;
}

FirstDifference describe_failure(const StepPair& step, size_t failed, const Both<int>& ops,
                                 const Finding* finding) {
  const Trace& trace = step.trace(failed);
  FirstDifference difference{.kind = DifferenceKind::Kernel, .name = "NaN or Inf"};
  set_ops(step, ops, difference);
  const bool has_raised = trace.summary.symptom && trace.summary.symptom->kind == "raised";
  difference.headline =
      cat("only ", kSideNames[failed], has_raised ? " raises an error" : " makes NaN or Inf");
  difference.sides[failed].label =
      finding != nullptr ? finding->label : "the result holds NaN or Inf";
  difference.sides[other(failed)].label = "does not fail";
  if (finding != nullptr) {
    difference.notes.push_back(
        cat("`nanhunt bisect ", trace.path, "` finds ", finding->cause, ": ", finding->headline));
    difference.confirmed.holds = finding->confirmed.holds;
  }
  difference.confirmed.reason = difference.confirmed.holds == true
                                    ? "with these elements made harmless, the failure is gone"
                                    : "no replay has taken the failure away";
  return difference;
}

}  // namespace nanhunt
