#include "session/recording_check.h"

#include "finding/wording.h"

namespace nanhunt {
namespace {

// Wide enough for a bfloat16 forward pass. It is there to catch a replay of something else.
constexpr double kLossTolerance = 0.05;
constexpr double kLossFloor = 1e-3;

bool differ(const std::optional<Counts>& recorded, const std::optional<Counts>& replayed) {
  return recorded && replayed && (recorded->bad() > 0) != (replayed->bad() > 0);
}

bool differ_in_number(const Counts& recorded, const Counts& replayed) {
  const bool same = recorded.nan == replayed.nan && recorded.posinf == replayed.posinf &&
                    recorded.neginf == replayed.neginf;
  return !same && recorded.bad() > 0 && replayed.bad() > 0;
}

void compare_outputs(const Replay& replay, std::vector<Disagreement>& found) {
  const Trace& trace = replay.trace();
  for (int index = 0; index < std::ssize(trace.outputs); ++index) {
    const Output& output = trace.outputs[index];
    const std::optional<Counts>& replayed = replay.output_counts(index);
    if (!output.recorded || !replayed) {
      continue;
    }
    const double size = output.recorded->max_abs;
    if (differ(output.recorded, replayed)) {
      found.push_back({{}, output.name, to_string(*output.recorded), to_string(*replayed)});
    } else if (output.role == OutputRole::Loss && size >= 0 && replayed->bad() == 0 &&
               std::fabs(size - replayed->max_abs) > kLossTolerance * size + kLossFloor) {
      found.push_back({{}, "the size of " + output.name, number(size), number(replayed->max_abs)});
    }
  }
}

std::string note_on_omissions(const Trace& trace) {
  const int64_t whole_ops = std::ranges::count_if(trace.extents.of_ops, &Extent::is_whole);
  if (!trace.omits_tensors() || whole_ops == trace.op_count()) {
    return "";
  }
  if (!trace.is_partial()) {
    return cat(trace.summary.spike ? "the step is large" : "the step failed before its update",
               ", so the trace omits the optimizer's state, and the replay and its proofs end with "
               "the gradients");
  }
  int64_t omitted = 0;
  int64_t bytes = 0;
  for (const auto& [tensor, hash, excerpt] : trace.tensors) {
    omitted += excerpt ? 1 : 0;
    bytes += excerpt ? (excerpt->of - tensor.size()) * info(tensor.dtype).bytes : 0;
  }
  return cat("to stay within max_trace_bytes the trace omits ", counted(omitted, "tensor"), " (",
             in_bytes(bytes), "). It has the recorded counts of all ops, and can replay ",
             whole_ops, " of ", trace.op_count(),
             trace.summary.spike ? ". That costs the what-ifs"
             : trace.summary.symptom
                 ? ". That costs the proofs of the place and of the fix, the patch, and the search "
                   "for further faults"
                 : ", so only those counts say that the step is finite");
}

}  // namespace

std::vector<Disagreement> disagreements(const Replay& replay) {
  const Trace& trace = replay.trace();
  std::vector<Disagreement> found;
  const auto add = [&](int op, const std::string& recorded, const std::string& replayed) {
    found.push_back({summarize(trace, op), cat("op ", op, ", ", op_and_location(trace, op), ","),
                     recorded, replayed});
  };
  for (const Result& result : trace.all_results) {
    const std::optional<Counts>& replayed = replay.counts(result.view.value);
    // The body of a collective leaves out the NaN and Inf that other ranks sent.
    if (differ(result.recorded, replayed) &&
        (replayed->bad() > 0 ||
         trace.summary.collective_at(trace.producer(result.view.value)) == nullptr)) {
      add(trace.producer(result.view.value), to_string(*result.recorded), to_string(*replayed));
    }
  }
  const int raised = trace.raised ? trace.raised->op : kNone;
  if (replay.stop() && replay.stop()->op != raised) {
    add(replay.stop()->op, "no error", "an error (" + replay.stop()->message + ")");
  } else if (!replay.stop() && raised != kNone && trace.body(raised) != nullptr &&
             trace.extent_of_op(raised).is_whole()) {
    add(raised, "an error", "no error");
  }
  compare_outputs(replay, found);
  return found;
}

void note_other_counts(const Replay& replay, std::vector<std::string>& notes) {
  const Trace& trace = replay.trace();
  int total = 0;
  std::string first;
  for (int op = 0; op < trace.op_count(); ++op) {
    for (const Result& result : trace.results(op)) {
      const std::optional<Counts>& replayed = replay.counts(result.view.value);
      if (!result.recorded || !replayed || !differ_in_number(*result.recorded, *replayed)) {
        continue;
      }
      if (++total == 1) {
        first = cat("op ", op, ", ", op_and_location(trace, op), ", with ", to_string(*replayed),
                    " instead of ", to_string(*result.recorded));
      }
      break;
    }
  }
  if (total > 0) {
    notes.push_back(cat(counted(total, "op"), " gave other numbers of NaN and Inf than recorded, ",
                        "as another order of arithmetic can; first ", first));
  }
}

std::vector<std::string> notes_on(const Trace& trace) {
  std::vector<std::string> notes = trace.summary.notes;
  if (std::string note = note_on_omissions(trace); !note.empty()) {
    notes.push_back(std::move(note));
  }
  if (trace.summary.reduced) {
    notes.emplace_back(
        "the trace is reduced, so its ops, rows and elements have other numbers than in the real "
        "step");
  }
  const OpTally tally = tally_ops(trace);
  if (tally.opaque > 0) {
    std::vector<std::string> names;
    for (const auto& [name, count] : tally.opaque_by_name) {
      names.push_back(name);
    }
    notes.push_back(cat(counted(tally.opaque, "opaque op"), " (", listed(names, 4),
                        ") kept the recorded results and ", tally.opaque == 1 ? "was" : "were",
                        " not recomputed"));
  }
  return notes;
}

}  // namespace nanhunt
