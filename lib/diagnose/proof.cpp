#include "diagnose/proof.h"

#include <algorithm>

#include <utility>

#include "causes/repairs.h"

namespace nanhunt {
namespace {

constexpr std::array<double, kScrubWays> kHarmless = {0.5, 0, 1};
constexpr double kTameLimit = 1e3;
constexpr double kSameLoss = 1e-5;

// A decision after the last computation, as for a log line, changes nothing in the step.
int last_computing_op(const Trace& trace) {
  int op = trace.op_count() - 1;
  while (op >= 0 && trace.site(op).kind == OpKind::Fetch) {
    --op;
  }
  return op;
}

std::string reason_to_void(const Replay& base, const Replay& changed) {
  const Trace& trace = base.trace();
  for (int op = 0; op < trace.op_count(); ++op) {
    const bool has_results = !trace.results(op).empty() || (trace.raised && trace.raised->op == op);
    if (trace.body(op) == nullptr && has_results && changed.reads_changed(op)) {
      return cat("the opaque op ", op_and_place(trace, op), " cannot follow the change");
    }
  }
  const int last = last_computing_op(trace);
  for (const auto& [op, values] : changed.decisions()) {
    const auto before = base.decisions().find(op);
    if (op < last && before != base.decisions().end() && before->second != values) {
      return cat("the program might branch differently at ", op_and_place(trace, op));
    }
  }
  if (changed.stop() && changed.stop()->kind == KernelFault::Kind::ChangedSize) {
    return cat(op_and_place(trace, changed.stop()->op), " would select another number of elements");
  }
  return "";
}

// The same ops as `edits` recomputes, with only the edits of `others`.
WhatIf control_for(Replay& base, const WhatIf& others, const WhatIf& edits) {
  WhatIf control = others;
  Editor editor(base.trace(), control);
  for (const auto& [op, edit] : edits.ops) {
    editor.touch(op);
  }
  for (const auto& [value, buffer] : edits.leaves) {
    editor.leaf(base, value);
  }
  return control;
}

bool loses_a_pin(const Replay& changed) {
  const Trace& trace = changed.trace();
  return std::ranges::any_of(trace.stored, [&](const auto& entry) {
    return changed.is_changed(entry.first) && !trace.is_leaf(entry.first) &&
           !trace.site(trace.producer(entry.first)).is_stored();
  });
}

bool is_bad(const Replay& replay, int op) {
  return std::ranges::any_of(replay.trace().results(op), [&](const Result& result) {
    const std::optional<Counts> counts = replay.known_counts(result.view.value);
    return counts && counts->bad() > 0;
  });
}

// The same fault recurs in other runs of the call, and in the gradients of all of them.
std::vector<int> recurrences_of(const Trace& trace, int op) {
  const int forward = trace.ops[op].forward;
  std::vector<int> ops = runs_of_call(trace, op);
  const std::vector<int> linked =
      gradient_ops_of(trace, forward == kNone ? ops : runs_of_call(trace, forward));
  ops.insert(ops.end(), linked.begin(), linked.end());
  return ops;
}

void scrub_leaf(Replay& base, const Event& event, double harmless, Editor& editor) {
  const Tensor& leaf = editor.leaf(base, event.value);
  const Mask badness = classify(leaf);
  for (int64_t i = 0; i < leaf.size(); ++i) {
    if ((badness[i] & event.classes()) != 0) {
      leaf.set(i, harmless);
    }
  }
}

bool runs_without_fault(Replay& replay, int op) {
  try {
    replay.backend().run(*replay.body(op), replay.operands(op), {});
    return true;
  } catch (const KernelFault&) {
    return false;
  }
}

// The event's node in a what-if. A discarded gradient is 0 and plays no part in the birth, so the
// base gives it, which spares the rest of the forward pass and the backward pass up to here.
Tensor born_again(Replay& changed, const Event& event) {
  const Trace& trace = changed.trace();
  const int op = event.place.op;
  BodyValues values(changed, op);
  if (event.only_discarded()) {
    const std::vector<bool> is_gradient = GradientFlow(trace).slots(op, values.body());
    for (int input = 0; input < trace.ops[op].operand_count; ++input) {
      if (is_gradient[input]) {
        values.provide(input, changed.root().operand(op, input));
      }
    }
  }
  return values.at(event.place.slot);
}

// How far the repair moved what was healthy at the op in question.
std::string describe_movement(Replay& base, Replay& repaired, int op) {
  const Trace& trace = base.trace();
  if (op == kNone || trace.results(op).empty()) {
    return "";
  }
  const View& view = trace.results(op).front().view;
  const std::vector<double> before = base.read(view).values();
  const std::vector<double> after = repaired.read(view).values();
  double largest = -1;
  for (size_t i = 0; i < before.size(); ++i) {
    if (std::isfinite(before[i]) && std::isfinite(after[i])) {
      largest = std::max(largest, std::fabs(after[i] - before[i]));
    }
  }
  if (largest < 0) {
    return "";
  }
  return cat("; finite results of ", trace.site(op).name,
             largest == 0 ? " are unchanged" : " move by at most " + number(largest));
}

}  // namespace

Trial run_trial(Replay& base, WhatIf edits) {
  Trial trial{std::make_unique<Replay>(base, std::move(edits)), {}, {}};
  trial.replay->run();
  trial.void_reason = reason_to_void(base, *trial.replay);
  trial.symptom = find_symptom(*trial.replay);
  return trial;
}

std::pair<Proof, Trial> prove(Replay& base, const WhatIf& others, WhatIf edits) {
  Trial trial = run_trial(base, std::move(edits));
  Proof proof{!trial.symptom, ""};
  if (!trial.void_reason.empty()) {
    proof = {std::nullopt, trial.void_reason};
  } else if (!trial.symptom &&
             (loses_a_pin(*trial.replay) || !others.ops.empty() || !others.leaves.empty())) {
    // The base is no fair control: it has other faults, or pins that the trial went without.
    if (!run_trial(base, control_for(base, others, trial.replay->edits())).symptom) {
      proof = {std::nullopt,
               "the control replay does not fail either, so the failure hangs on rounding or on "
               "another finding"};
    }
  }
  return {proof, std::move(trial)};
}

bool make_harmless(Replay& base, const Fault& fault, int way, WhatIf& edits) {
  const Trace& trace = base.trace();
  const Event& event = fault.event;
  const std::vector<int>& meetings = fault.explanation.also_scrub;
  Editor editor(trace, edits);
  if (event.kind == Event::Kind::Raise) {
    return editor.tolerate(event.place.op);
  }
  const bool spoils_forward =
      meetings.empty() || trace.site(meetings.front()).phase <= Phase::Forward;
  if (event.kind == Event::Kind::Leaf && spoils_forward) {
    scrub_leaf(base, event, kHarmless[way], editor);
    return true;
  }

  // Most ops are scrubbed only while their operands hold no NaN, lest they hide another fault.
  std::map<int, bool> only_if_born_here;
  const int origin = spoils_forward ? event.place.op : meetings.front();
  const bool tames = fault.overflowed && way > 0;
  for (const int op : recurrences_of(trace, origin)) {
    if (op == origin || (trace.body(op) != nullptr && (tames || is_bad(base, op)))) {
      only_if_born_here[op] = true;
    }
  }
  for (const int op : spoils_forward ? fault.births_beside_nan : meetings) {
    only_if_born_here[op] = false;
  }
  return std::ranges::all_of(only_if_born_here, [&](const auto& entry) {
    const bool forward = trace.site(entry.first).phase <= Phase::Forward;
    // Infinities beside a NaN in the forward pass are masks.
    const Badness classes = forward && event.classes() == kNan ? kNan : kBad;
    const bool is_gradient = trace.site(entry.first).phase == Phase::Backward;
    return editor.scrub(entry.first, {is_gradient ? 0 : kHarmless[way], classes,
                                      tames ? kTameLimit : HUGE_VAL, entry.second});
  });
}

std::optional<bool> rows_are_guilty(Replay& base, const WhatIf& others, const Fault& fault) {
  const Trace& trace = base.trace();
  const Repairs& repairs = fault.explanation.repairs;
  const auto replacement = std::ranges::find_if(repairs, &Repair::replaces_rows);
  const Event& event = fault.event;
  const int op = event.place.op;
  WhatIf edits = others;
  Editor editor(trace, edits);
  if (replacement == repairs.end() || !replacement->apply(editor)) {
    return std::nullopt;
  }
  Replay changed(base, std::move(edits));
  for (int earlier = 0; earlier <= op; ++earlier) {
    // The program may have cut the batch by lengths that it read from it.
    if (trace.site(earlier).kind != OpKind::Compute && changed.reads_changed(earlier)) {
      return std::nullopt;
    }
  }
  try {
    if (event.kind == Event::Kind::Raise) {
      return runs_without_fault(changed, op);
    }
    if (event.kind != Event::Kind::Leaf &&
        (event.place.slot == kNone || changed.edits().ops.contains(op) || fault.deliberate ||
         is_constant(base, event.place))) {
      return std::nullopt;
    }
    const Mask now = classify(event.kind == Event::Kind::Leaf ? changed.buffer(event.value)
                                                              : born_again(changed, event));
    for (size_t i = 0; i < now.size(); ++i) {
      if (event.marks[i] != 0 && (now[i] & event.classes()) != 0) {
        return false;
      }
    }
    return true;
  } catch (const Unavailable&) {
    return std::nullopt;
  }
}

Fix choose_fix(Replay& base, const WhatIf& others, const Fault& fault) {
  Fix first{fault.explanation.advice, {std::nullopt, "no edit of the graph expresses it"}, ""};
  bool tried = false;
  const std::optional<double> old_loss = loss_of(base);
  for (const Repair& repair : fault.explanation.repairs) {
    WhatIf edits = others;
    Editor editor(base.trace(), edits);
    try {
      if (!repair.apply(editor)) {
        continue;
      }
      auto [proof, trial] = prove(base, others, std::move(edits));
      Fix fix{repair.summary, proof, ""};
      if (proof.holds == true) {
        const std::optional<double> loss = loss_of(*trial.replay);
        const bool comparable = loss && old_loss && std::isfinite(*old_loss);
        const bool same =
            comparable && std::fabs(*loss - *old_loss) <= kSameLoss * std::fabs(*old_loss);
        if (repair.must_keep_loss && comparable && !same) {
          continue;
        }
        fix.effect = base.trace().raised ? "the op now runs" : "the step ends finite";
        if (loss) {
          fix.effect += same ? " and the loss is unchanged" : ", with loss " + number(*loss);
          fix.effect += comparable && number(*loss) != number(*old_loss) && !same
                            ? " instead of " + number(*old_loss)
                            : "";
        }
        if (!same && trial.replay->edits().leaves.empty()) {
          fix.effect += describe_movement(base, *trial.replay,
                                          written_op(base.trace(), fault.event.place.op));
        }
        return fix;
      }
      if (proof.holds == false) {
        fix.effect = "the step still fails: it " + describe(*trial.replay, *trial.symptom);
      }
      if (!repair.replaces_rows && !std::exchange(tried, true)) {
        first = fix;
      }
    } catch (const Unavailable&) {
      continue;  // The repair needs a value that the failed step never had.
    }
  }
  return first;
}

}  // namespace nanhunt
