// What happened in a run, and which of its traces shows that.
#include <algorithm>
#include <tuple>

#include "tensor/error.h"
#include "trace/runs.h"

namespace nanhunt {

std::optional<int64_t> Run::failed_step() const {
  if (log && !log->failures.empty()) {
    return log->failures.front().step;
  }
  const auto failed = std::ranges::find_if(traces, &TraceFile::is_failure);
  return failed == traces.end() ? std::nullopt : std::optional(failed->summary.step);
}

std::vector<BadStep> Run::spikes() const {
  std::vector<BadStep> all = log ? log->spikes : std::vector<BadStep>{};
  for (const TraceFile& file : traces) {
    if (file.summary.spike) {
      all.push_back({file.summary.step, ""});
    }
  }
  std::ranges::stable_sort(all, {}, &BadStep::step);
  const auto same_step = [](const BadStep& a, const BadStep& b) { return a.step == b.step; };
  all.erase(std::unique(all.begin(), all.end(), same_step), all.end());
  return all;
}

const TraceFile* first_spike(const std::vector<TraceFile>& files) {
  const auto first = std::ranges::min_element(files, {}, [](const TraceFile& file) {
    const Summary& summary = file.summary;
    const Spike spike = summary.spike.value_or(Spike{});
    // Prefer a spike of the loss: all ranks share the gradient, but the loss shows whose batch it
    // was.
    return std::tuple(!summary.spike, summary.step, summary.is_summary_only,
                      spike.measure != "loss", spike.usual - spike.value);
  });
  return first != files.end() && first->summary.spike ? &*first : nullptr;
}

const TraceFile& default_trace(const Runs& runs) {
  const auto has_traces = [](const Run& run) { return !run.traces.empty(); };
  const auto first = std::ranges::find_if(runs.last, has_traces);
  const Run& run = first == runs.last.end() ? runs.last.front() : *first;
  const std::vector<TraceFile>& files = run.traces;
  auto failed = std::ranges::find_if(files, &TraceFile::is_failure);
  if (const auto step = runs.last.front().failed_step();
      files.empty() || (step && failed == files.end())) {
    const Run& lacking = runs.last.front();
    if (!lacking.unreadable.empty()) {
      fail(lacking.unreadable.front());
    }
    const RunLog log = lacking.log.value_or(RunLog{});
    require(log.damage.empty(), log.damage);
    fail("the last run (", log.path, ") has no trace",
         step ? cat(" of step ", *step, ", which failed") : "");
  }
  if (failed == files.end()) {
    if (const TraceFile* spike = first_spike(files)) {
      return *spike;
    }
    failed = std::ranges::find_if(
        files, [](const TraceFile& file) { return file.summary.symptom.has_value(); });
  }
  const TraceFile& found = failed == files.end() ? files.back() : *failed;
  if (found.summary.world_size == 1) {
    return found;
  }
  return *std::ranges::min_element(files, {}, [&](const TraceFile& file) {
    const Summary& summary = file.summary;
    return std::tuple(summary.step != found.summary.step, summary.handled != found.summary.handled,
                      !summary.failed_first(), !summary.symptom, summary.is_summary_only);
  });
}

}  // namespace nanhunt
