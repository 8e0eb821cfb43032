#include "diagnose/find_fault.h"

#include <algorithm>

#include "blame/recorded_trail.h"
#include "blame/trail_gap.h"
#include "causes/causes.h"
#include "causes/discarded_value.h"
#include "causes/repairs.h"
#include "session/verdict.h"

namespace nanhunt {
namespace {

// clamp(log(0)) hides the -Inf, and only the gradient of log shows it. The fault is still the
// log's.
std::optional<Fault> fault_of_forward_op(Replay& replay, const Trail& trail, const Event& event) {
  RuleContext context(replay, trail, event);
  if (event.kind != Event::Kind::Birth || discarding_product(context) != nullptr) {
    return std::nullopt;
  }
  const std::optional<RuleContext::ForwardValue> forward = context.forward_value();
  if (!forward || std::isfinite(forward->value)) {
    return std::nullopt;
  }
  const View& result = replay.trace().results(context.written_op()).front().view;
  Mask classes = classify(replay.read(result));
  const Mask marks = whole_marks(replay, event);
  for (size_t i = 0; i < classes.size(); ++i) {
    classes[i] = marks[i] != 0 ? classes[i] : 0;
  }
  Trail inner = follow_trail(replay, {{result, classes}});
  const Event* birth = first_fault(replay, inner);
  if (birth == nullptr || birth->place.op != context.written_op()) {
    return std::nullopt;
  }
  inner.next = trail.next;
  inner.next[birth->place.op] = event.place.op;
  Fault fault = describe_fault(replay, inner, *birth);
  fault.finding.notes.emplace_back(
      "the forward pass hides the value, but its gradient is not finite either");
  return fault;
}

int last_fetch(const Trace& trace) {
  int op = trace.op_count() - 1;
  while (op >= 0 && trace.site(op).kind != OpKind::Fetch) {
    --op;
  }
  return op;
}

// where(isfinite(x), y, NaN) writes a NaN, but the fault is that of x. This gives the bad elements
// of x.
std::vector<TrailStart> bad_behind_fill(Replay& replay, const Trail& trail, const Event& event) {
  if (event.kind != Event::Kind::Birth || event.place.slot == kNone || event.classes() != kNan ||
      trail.fills.empty() || !is_constant(replay, event.place)) {
    return {};
  }
  Elements elements(replay);
  const Event& fill = trail.fills.back();
  const std::optional<Element> test =
      comparison_behind(elements, elements.arg({fill.place, first_marked(fill.marks)}, 0));
  const bool has_met_bad =
      test && test->place.op < fill.place.op && !std::isfinite(elements.at(elements.arg(*test, 0)));
  return has_met_bad ? bad_behind(replay, test->place.op, kBad) : std::vector<TrailStart>{};
}

std::optional<Fault> fault_from(Replay& replay, const std::vector<TrailStart>& starts);

Fault fault_at(Replay& replay, const Trail& trail, const Event& event) {
  std::optional<Fault> fault = fault_of_forward_op(replay, trail, event);
  if (const std::vector<TrailStart> tested = bad_behind_fill(replay, trail, event);
      !tested.empty()) {
    fault = fault_from(replay, tested);
  }
  return fault ? std::move(*fault) : describe_fault(replay, trail, event);
}

// For a partial trace that does not show whether `reader` was meant to mask the value. If it was,
// the cause and the fix would be others, so the cause is left open.
Fault fault_that_may_be_masked(Replay& replay, const Trail& trail, const Event& event,
                               const std::string& reader) {
  Fault alone = describe_fault(replay, trail, event);
  if (alone.came_from_another_rank() || alone.blames(Culprit::Unexplained) ||
      alone.blames(Culprit::Run)) {
    return alone;
  }
  return describe_fault(replay, trail, event,
                        cat("taken alone it is `", alone.finding.cause, "`, but whether ", reader,
                            " was meant to discard it is unknown"));
}

std::string doubt_about(const Trace& trace, const TrailGap::Ambiguity& ambiguity) {
  const auto name = [&](const Event& birth) {
    return birth.kind == Event::Kind::Leaf ? "an input" : op_and_location(trace, birth.place.op);
  };
  return cat(op_and_location(trace, ambiguity.op),
             " leaves out some NaN or Inf, and whether that of ", name(ambiguity.first), " or of ",
             name(ambiguity.second), " gets through is unknown");
}

// The trail of a partial trace goes by the recorded counts up to where it has tensors.
std::optional<Fault> fault_in_partial_trace(Replay& replay, const std::vector<TrailStart>& starts) {
  const Trace& trace = replay.trace();
  const TrailGap gap = find_trail_gap(replay, starts);
  const Trail trail = follow_trail(replay, gap.starts);
  const Event* event = first_fault(replay, trail);
  const bool has_birth = event != nullptr && is_first_birth(replay, gap, *event);
  if (gap.ambiguity) {
    const std::string doubt = doubt_about(trace, *gap.ambiguity);
    return has_birth ? describe_fault(replay, trail, *event, doubt)
                     : describe_fault(replay, {}, gap.ambiguity->first, doubt);
  }
  if (!has_birth) {
    if (gap.omitted_birth) {
      throw Omitted();
    }
    return std::nullopt;
  }
  Fault fault = fault_at(replay, trail, *event);
  if (gap.possible_masked_product != kNone && !fault.plan.shown &&
      !fault.blames(Culprit::Unexplained) && !fault.came_from_another_rank()) {
    return fault_that_may_be_masked(replay, trail, *event,
                                    op_and_location(trace, gap.possible_masked_product));
  }
  if (gap.first_op != kNone) {
    fault.finding.limits.push_back(cat("from op ", gap.first_op,
                                       " on, the way to the symptom goes by the recorded counts, "
                                       "which do not show a further fault or a mask"));
  }
  return fault;
}

std::optional<Fault> fault_from(Replay& replay, const std::vector<TrailStart>& starts) {
  if (replay.trace().is_partial()) {
    return fault_in_partial_trace(replay, starts);
  }
  const Trail trail = follow_trail(replay, starts);
  const Event* event = first_fault(replay, trail);
  return event == nullptr ? std::nullopt : std::optional(fault_at(replay, trail, *event));
}

// For a partial trace whose trail cannot be followed. Only the op is certain.
Fault undecided_fault(Replay& replay, const Event& birth) {
  const Trace& trace = replay.trace();
  if (birth.kind == Event::Kind::Leaf) {
    return fault_that_may_be_masked(replay, {}, birth, "a later op");
  }
  try {
    const Trail trail =
        follow_trail(replay, {start_at(replay, trace.result_of(birth.value).view, kBad)});
    if (const Event* event = first_fault(replay, trail)) {
      return fault_that_may_be_masked(replay, trail, *event, "a later op");
    }
    // The replay is finite here, so the kernel may be to blame.
    if (trace.extent_of_op(birth.place.op).is_whole()) {
      if (Fault fault = describe_fault(replay, {}, birth);
          fault.blames(Culprit::Kernel) || fault.blames(Culprit::Matrix)) {
        return fault;
      }
    }
  } catch (const Unavailable&) {
    // The counts still place it.
  }
  return describe_fault(replay, {}, birth, "why it was born is unknown");
}

// The NaN or Inf that made an argument check raise. The infinities of a mask do not count, and a
// scalar is never taken for a mask.
std::optional<Fault> fault_behind_test(Replay& replay, int op) {
  if (std::optional<Fault> fault = fault_from(replay, bad_behind(replay, op, kNan))) {
    return fault;
  }
  const std::vector<TrailStart> starts = bad_behind(replay, op, kInf);
  std::optional<Fault> fault = fault_from(replay, starts);
  return fault && (!fault->deliberate || starts.front().classes.size() == 1) ? fault : std::nullopt;
}

// An ODE solver rejects each step that gives NaN, and at last raises because it makes no progress.
std::optional<Fault> fault_behind_rejections(Replay& replay, int op) {
  std::optional<Fault> fault = fault_from(replay, nan_in_control_flow(replay, op));
  if (!fault || fault->event.kind == Event::Kind::Leaf || is_constant(replay, fault->event.place)) {
    return std::nullopt;
  }
  fault->finding.notes.emplace_back(
      "the NaN decided an earlier test, on the way to the check that raised");
  return fault;
}

}  // namespace

std::optional<Fault> find_fault(Replay& replay, const Symptom& symptom) {
  std::optional<Fault> fault;
  // A bad index is its own fault, whatever else the operands hold.
  if (symptom.raised_op != kNone) {
    fault = describe_raise(replay, symptom.raised_op);
  }
  std::optional<Fault> earlier;
  if (!fault) {
    earlier = fault_from(replay, starts_of(replay, symptom));
  } else if (!fault->blames(Culprit::Index)) {
    earlier = fault->blames(Culprit::Unexplained)
                  ? fault_behind_test(replay, symptom.raised_op)
                  : fault_from(replay, bad_behind(replay, symptom.raised_op, kNan));
  }
  if (!earlier && fault && replay.trace().is_raising_test(symptom.raised_op)) {
    earlier = fault_behind_rejections(replay, symptom.raised_op);
  }
  if (earlier) {
    fault = std::move(earlier);
  }
  if (fault) {
    fault->finding.symptom = describe(replay, symptom);
  }
  return fault;
}

std::optional<Fault> find_recorded_fault(Replay& replay, const std::optional<Symptom>& symptom) {
  const Trace& trace = replay.trace();
  const auto described = [&](std::optional<Fault> fault) {
    if (fault && symptom) {
      fault->finding.symptom = describe(replay, *symptom);
    } else if (fault && trace.summary.symptom) {
      const RecordedSymptom& recorded = *trace.summary.symptom;
      fault->finding.symptom =
          cat("when recorded, ", recorded.kind == "raised" ? "the step raised " : "it reached ",
              recorded.name);
    }
    return fault;
  };
  try {
    // Whether a nearly singular matrix is refused depends on the library's rounding.
    if (trace.raised && !symptom) {
      Fault fault = describe_raise(replay, trace.raised->op);
      return fault.blames(Culprit::Matrix) ? described(std::move(fault)) : std::nullopt;
    }
    if (trace.summary.symptom && trace.summary.symptom->kind == "raised" && !trace.raised) {
      const int fetch = last_fetch(trace);
      if (fetch == kNone) {
        return std::nullopt;
      }
      if (std::optional<Fault> fault = fault_behind_test(replay, fetch)) {
        return described(std::move(fault));
      }
      Fault refusal = describe_raise(replay, fetch);
      return refusal.blames(Culprit::Value) ? described(std::move(refusal)) : std::nullopt;
    }
  } catch (const Unavailable&) {
    return std::nullopt;
  }
  const std::optional<Event> event = recorded_birth(replay, outputs_bad_when_recorded(trace));
  if (!event && trace.raised && trace.is_partial()) {
    return described(describe_fault(replay, {},
                                    {Event::Kind::Raise, {trace.raised->op, kNone}, kNone, {}},
                                    "why it raised is unknown"));
  }
  if (!event) {
    return std::nullopt;
  }
  if (trace.is_partial()) {
    return described(undecided_fault(replay, *event));
  }
  if (!replay.has_run() && event->kind != Event::Kind::Leaf) {
    try {
      const View& result = trace.result_of(event->value).view;
      if (auto fault = fault_from(replay, {{result, classify(replay.read(result))}})) {
        fault->finding.notes.emplace_back(
            "this goes by the recorded counts and the op's own operands; a full bisect may name a "
            "more specific cause");
        return described(std::move(fault));
      }
    } catch (const Unavailable&) {
      return described(describe_fault(replay, {}, *event));
    }
  }
  Fault fault = describe_fault(replay, {}, *event);
  // Otherwise the replay contradicts the recording here, and cannot say why.
  const bool stands = !replay.has_run() || fault.came_from_another_rank() ||
                      fault.blames(Culprit::Kernel) || fault.blames(Culprit::Matrix);
  if (const std::optional<Counts> recorded = event->kind == Event::Kind::Leaf
                                                 ? std::nullopt
                                                 : trace.result_of(event->value).recorded) {
    fault.finding.op = summarize(trace, event->place.op, *recorded, event->value);
  }
  return stands ? described(std::move(fault)) : std::nullopt;
}

}  // namespace nanhunt
