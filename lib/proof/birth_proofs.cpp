#include "proof/birth_proofs.h"

#include <algorithm>

#include "causes/origins.h"
#include "kernels/run_in_blocks.h"

namespace nanhunt {
namespace {

bool runs_without_fault(Replay& before, Replay& replay, int op) {
  if (replay.body(op) == nullptr) {
    return replay.operand(op, 0).values() != before.operand(op, 0).values();
  }
  try {
    run_in_blocks(replay.backend(), *replay.body(op), replay.operands(op), {});
    return true;
  } catch (const KernelFault&) {
    return false;
  }
}

bool is_as_bad(const Tensor& tensor, const Mask& marks, Badness classes) {
  const Mask now = classify(tensor);
  for (size_t i = 0; i < now.size(); ++i) {
    if (marks[i] != 0 && (now[i] & classes) != 0) {
      return true;
    }
  }
  return false;
}

// Whether the event's node is as bad in a what-if. A discarded gradient is 0 and plays no part in
// the birth, so the base gives it, which spares the rest of the forward pass and the backward pass
// up to here.
bool is_born_again(Replay& changed, const Event& event) {
  const Trace& trace = changed.trace();
  const int op = event.place.op;
  BodyValues values(changed, event.place);
  if (event.only_discarded()) {
    const std::vector<bool> is_gradient = GradientFlow(trace).slots(op, values.body());
    for (int input = 0; input < trace.ops[op].operand_count; ++input) {
      if (is_gradient[input]) {
        values.provide(input, changed.root().operand(op, input));
      }
    }
  }
  const Badness classes = event.classes();
  return is_as_bad(values.at(event.place.slot), event.marks, classes) ||
         std::ranges::any_of(event.other_blocks, [&](const auto& other) {
           values.open(other.first);
           return is_as_bad(values.at(event.place.slot), other.second.unpacked(), classes);
         });
}

int64_t bad_results(Replay& replay, const Event& event) {
  if (event.kind == Event::Kind::Leaf) {
    return replay.backend().scan(replay.buffer(event.value)).bad();
  }
  int64_t bad = 0;
  for (const Result& result : replay.trace().results(event.place.op)) {
    bad += replay.backend().scan(replay.read(result.view)).bad();
  }
  return bad;
}

// Fewer bad elements are enough, since the others may have origins of their own.
bool is_less_bad(Replay& before, Replay& after, const Event& event) {
  return event.kind == Event::Kind::Raise ? runs_without_fault(before, after, event.place.op)
                                          : bad_results(after, event) < bad_results(before, event);
}

Proof prove_origin(Replay& replay, const OriginExplanation& at_origin, const Event& event) {
  if (!at_origin.make_ordinary) {
    return at_origin.origin.confirmed;
  }
  const Trace& trace = replay.trace();
  WhatIf edits = replay.edits();
  Editor editor(trace, edits);
  if (!at_origin.make_ordinary(editor)) {
    return {std::nullopt, "a replay cannot make this change"};
  }
  Replay changed(replay.root(), std::move(edits));
  if (is_less_bad(replay, changed, event)) {
    return {true, ""};
  }
  for (int op = 0; op < event.place.op; ++op) {
    if (trace.body(op) == nullptr && !trace.results(op).empty() && changed.reads_changed(op)) {
      return {std::nullopt,
              cat("the opaque op ", op_and_location(trace, op), " cannot follow the change")};
    }
  }
  return {false, ""};
}

}  // namespace

std::optional<bool> verify_rows(Replay& base, const WhatIf& others, const Fault& fault) {
  const Trace& trace = base.trace();
  const std::vector<Repair>& repairs = fault.plan.repairs;
  const auto replacement = std::ranges::find_if(repairs, &Repair::replaces_rows);
  const Event& event = fault.event;
  const int op = event.place.op;
  WhatIf edits = others;
  Editor editor(trace, edits);
  const auto is_omitted = [&](const Input& input) {
    return input.role == InputRole::Batch && !trace.extent(input.view.value).is_whole();
  };
  if (replacement == repairs.end() || std::ranges::any_of(trace.inputs, is_omitted) ||
      !replacement->apply(editor)) {
    return std::nullopt;
  }
  Replay changed(base, std::move(edits));
  for (int earlier = 0; earlier <= op; ++earlier) {
    // The program may have cut the batch by lengths that it read from it.
    if (trace.site(earlier).kind != OpKind::Compute && !trace.is_raising_test(earlier) &&
        changed.reads_changed(earlier)) {
      return std::nullopt;
    }
  }
  try {
    if (event.kind == Event::Kind::Raise) {
      return runs_without_fault(base, changed, op);
    }
    if (event.kind != Event::Kind::Leaf &&
        (event.place.slot == kNone || changed.edits().ops.contains(op) || fault.deliberate ||
         is_constant(base, event.place))) {
      return std::nullopt;
    }
    return event.kind == Event::Kind::Leaf
               ? !is_as_bad(changed.buffer(event.value), event.marks, event.classes())
               : !is_born_again(changed, event);
  } catch (const Unavailable&) {
    return std::nullopt;
  }
}

Finding with_origin(Replay& replay, Fault& fault) {
  Finding finding = fault.finding;
  std::optional<OriginExplanation>& at_origin = fault.plan.at_origin;
  const bool may_replay = !replay.has_work_limit();
  try {
    if (may_replay) {
      add_origin(replay, fault.event, fault.plan, finding);
    }
    if (at_origin) {
      at_origin->origin.confirmed =
          may_replay ? prove_origin(replay, *at_origin, fault.event) : Proof{{}, "--no-replay"};
    }
  } catch (const Omitted& omitted) {
    if (at_origin) {
      at_origin->origin.confirmed = {std::nullopt, omitted.what()};
    } else {
      finding.limits.emplace_back("the search for the origin ended at an omitted tensor");
    }
  } catch (const Unavailable&) {
    if (at_origin) {
      at_origin->origin.confirmed = {std::nullopt,
                                     "it needs a value that the failed step never had"};
    }
  }
  // An origin that the replay refutes is not reported.
  if (at_origin && at_origin->origin.confirmed.holds == false) {
    at_origin.reset();
  }
  if (at_origin) {
    finding.origin = at_origin->origin;
    // Advice for the birth would only hide the fault, so that for the origin replaces it.
    finding.advice = at_origin->may_be_guarded ? finding.advice : at_origin->advice;
  }
  return finding;
}

}  // namespace nanhunt
