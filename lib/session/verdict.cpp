#include "session/verdict.h"

#include <algorithm>

#include "blame/compiled_failure.h"

namespace nanhunt {
namespace {

std::optional<Counts> recorded_counts(const Trace& trace, const Output& output) {
  if (output.recorded || trace.is_leaf(output.view.value)) {
    return output.recorded;
  }
  const Result& result = trace.result_of(output.view.value);
  return trace.layout(result.view) == trace.layout(output.view) ? result.recorded : std::nullopt;
}

// Whether the recorder failed the step for infinities in a returned value, which the replay has too
// and takes for a mask.
bool is_explained_mask(Replay& replay) {
  const Trace& trace = replay.trace();
  const std::string& kind = trace.summary.symptom->kind;
  if (kind != "returned" && kind != "fetched") {
    return false;
  }
  const auto output = std::ranges::find(trace.outputs, trace.summary.symptom->name, &Output::name);
  if (output == trace.outputs.end()) {
    return false;
  }
  const std::optional<Counts> recorded = recorded_counts(trace, *output);
  const std::optional<Counts> replayed =
      replay.has_run() ? replay.output_counts(static_cast<int>(output - trace.outputs.begin()))
                       : recorded;
  return recorded && replayed && recorded->nan == 0 && recorded->bad() > 0 &&
         recorded->bad() == replayed->bad();
}

// What a partial trace did not replay is finite only if the recording says so.
bool lacks_evidence(const Replay& replay) {
  const Trace& trace = replay.trace();
  const auto is_uncounted = [&](const Output& output) {
    return is_inexact(trace.type(output.view).dtype) && !recorded_counts(trace, output);
  };
  return trace.is_partial() && (replay.has_run() || trace.outputs.empty() ||
                                std::ranges::any_of(trace.outputs, is_uncounted));
}

}  // namespace

std::vector<const Output*> outputs_bad_when_recorded(const Trace& trace) {
  const std::optional<RecordedSymptom>& symptom = trace.summary.symptom;
  std::vector<const Output*> bad;
  for (const Output& output : trace.outputs) {
    const std::optional<Counts> counts = recorded_counts(trace, output);
    if (!counts || counts->bad() == 0 || output.excused) {
      continue;
    }
    if (counts->nan > 0 || output.role <= OutputRole::Gradient ||
        (symptom && symptom->name == output.name)) {
      bad.push_back(&output);
    }
  }
  if (!bad.empty()) {
    const OutputRole first = std::ranges::min(bad, {}, &Output::role)->role;
    std::erase_if(bad, [&](const Output* output) { return output->role != first; });
  }
  return bad;
}

Verdict verdict_of(Replay& replay, const std::optional<Symptom>& symptom) {
  const Trace& trace = replay.trace();
  const bool failed =
      trace.summary.symptom || trace.raised || !outputs_bad_when_recorded(trace).empty();
  if (!symptom) {
    const bool excused = trace.summary.symptom && is_explained_mask(replay) &&
                         !find_compiled_failure(replay, symptom);
    return (failed && !excused) || lacks_evidence(replay) ? Verdict::Inconclusive : Verdict::Clean;
  }
  const auto was_finite = [&](const Output* output) {
    const std::optional<Counts> counts = recorded_counts(trace, *output);
    return counts && counts->bad() == 0;
  };
  const bool contradicted =
      !failed && !symptom->outputs.empty() && std::ranges::all_of(symptom->outputs, was_finite);
  return contradicted ? Verdict::Inconclusive : Verdict::Found;
}

}  // namespace nanhunt
