#include "proof/proof.h"

#include <algorithm>

#include "blame/finiteness_test.h"

namespace nanhunt {
namespace {

constexpr std::array<double, kHarmlessValueCount> kHarmless = {0.5, 0, 1};
constexpr double kClampLimit = 1e3;

// The program may branch on a value after this op, as for a log line, without changing the step.
int last_computing_op(const Trace& trace) {
  // The ops after a check that raised only build its message.
  int op = trace.raised ? trace.raised->op : trace.op_count() - 1;
  while (op >= 0 && trace.site(op).kind == OpKind::Fetch) {
    --op;
  }
  return op;
}

std::string why_invalid(Replay& base, const Replay& changed) {
  const Trace& trace = base.trace();
  for (int op = 0; op < trace.op_count(); ++op) {
    const bool has_results = !trace.results(op).empty() || (trace.raised && trace.raised->op == op);
    if (trace.body(op) == nullptr && has_results && !trace.is_raising_test(op) &&
        changed.reads_changed(op)) {
      return cat("the opaque op ", op_and_location(trace, op), " cannot follow the change");
    }
  }
  const int last = last_computing_op(trace);
  for (const auto& [op, values] : changed.decisions()) {
    const auto before = base.decisions().find(op);
    // A test for NaN or Inf is expected to flip: the program then runs as in every healthy step.
    if (op < last && before != base.decisions().end() && before->second != values &&
        !only_tests_finiteness(base, changed, op)) {
      return cat("the program might branch differently at ", op_and_location(trace, op));
    }
  }
  if (changed.stop() && changed.stop()->kind == KernelFault::Kind::ChangedSize) {
    return cat(op_and_location(trace, changed.stop()->op),
               " would select another number of elements");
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
  const Badness classes = event.classes();
  for (int64_t i = 0; i < std::ssize(badness); ++i) {
    if ((badness[i] & classes) != 0) {
      leaf.set(i, harmless);
    }
  }
}

}  // namespace

Trial run_trial(Replay& base, WhatIf edits) {
  Trial trial{std::make_unique<Replay>(base, std::move(edits)), {}, {}};
  trial.replay->run();
  trial.why_invalid = why_invalid(base, *trial.replay);
  trial.symptom = find_symptom(*trial.replay);
  return trial;
}

std::pair<Proof, Trial> prove(Replay& base, const WhatIf& others, WhatIf edits) {
  Trial trial = run_trial(base, std::move(edits));
  Proof proof{!trial.symptom, ""};
  if (!trial.why_invalid.empty()) {
    proof = {std::nullopt, trial.why_invalid};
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

bool make_harmless(Replay& base, const Fault& fault, int attempt, WhatIf& edits) {
  const Trace& trace = base.trace();
  const Event& event = fault.event;
  const std::vector<int>& masked_products = fault.plan.also_scrub;
  Editor editor(trace, edits);
  if (event.kind == Event::Kind::Raise) {
    return editor.tolerate(event.place.op);
  }
  const bool harms_forward =
      masked_products.empty() || trace.site(masked_products.front()).phase <= Phase::Forward;
  if (event.kind == Event::Kind::Leaf && harms_forward) {
    scrub_leaf(base, event, kHarmless[attempt], editor);
    return true;
  }

  // An op that reads NaN may only be passing on another fault, so its results are mostly left
  // alone.
  std::map<int, bool> only_if_born_here;
  const int origin = harms_forward ? event.place.op : masked_products.front();
  const bool clamps = fault.overflowed && attempt > 0;
  for (const int op : recurrences_of(trace, origin)) {
    if (op == origin || (trace.body(op) != nullptr && (clamps || is_bad(base, op)))) {
      only_if_born_here[op] = true;
    }
  }
  for (const int op : harms_forward ? fault.births_that_read_nan : masked_products) {
    only_if_born_here[op] = false;
  }
  return std::ranges::all_of(only_if_born_here, [&](const auto& entry) {
    const bool forward = trace.site(entry.first).phase <= Phase::Forward;
    // Infinities beside a NaN in the forward pass are masks.
    const Badness classes = forward && event.classes() == kNan ? kNan : kBad;
    const bool is_gradient = trace.site(entry.first).phase == Phase::Backward;
    return editor.scrub(entry.first, {is_gradient ? 0 : kHarmless[attempt], classes,
                                      clamps ? kClampLimit : HUGE_VAL, entry.second});
  });
}

}  // namespace nanhunt
