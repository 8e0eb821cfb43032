#include <algorithm>

#include "bisect/bisect.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

// The traces of one step: one for each rank.
using StepTraces = std::vector<TraceFile>;

bool has_symptom(const TraceFile& file) {
  return file.summary.symptom.has_value();
}

bool has_failed(const StepTraces& step) {
  return std::ranges::any_of(step, has_symptom);
}

int64_t number_of(const StepTraces& step) {
  return step.front().summary.step;
}

// Groups the ranks' traces by step. With gradient accumulation a rank has several traces with one
// step number, and its nth goes with the nth of the other ranks.
std::vector<StepTraces> steps_of(std::vector<TraceFile> files) {
  std::ranges::stable_sort(files, {}, [](const TraceFile& file) {
    return std::pair(file.summary.step, file.summary.world_size > 1 && !has_symptom(file));
  });
  using Key = std::pair<std::string, int64_t>;
  std::map<std::pair<Key, int64_t>, int> seen_of_rank;
  std::map<std::pair<Key, int>, size_t> positions;
  std::vector<StepTraces> steps;
  for (TraceFile& file : files) {
    const Summary& summary = file.summary;
    size_t position = steps.size();
    if (summary.world_size > 1) {
      const Key key = {summary.run, summary.step};
      const int repeat = seen_of_rank[{key, summary.rank}]++;
      position = positions.try_emplace({key, repeat}, position).first->second;
    }
    steps.resize(std::max(steps.size(), position + 1));
    steps[position].push_back(std::move(file));
  }
  for (StepTraces& step : steps) {
    std::ranges::sort(step, {}, [](const TraceFile& file) { return file.summary.rank; });
  }
  return steps;
}

class StepSearch {
 public:
  StepSearch(const std::vector<StepTraces>& steps, const Settings& settings)
      : steps_(steps), settings_(settings) {}

  const Report& report_of(size_t index) {
    if (!reports_.contains(index)) {
      const StepTraces& step = steps_[index];
      if (step.front().summary.world_size > 1) {
        reports_[index] = bisect_ranks(step, settings_);
      } else {
        Session session(step.front().path, settings_);
        reports_[index] = bisect_step(session);
      }
      replayed_ += reports_[index].traces_replayed;
    }
    return reports_[index];
  }

  // The first bad trace in [low, high], given that `high` is bad. Poisoned state stays poisoned.
  size_t first_bad(size_t low, size_t high) {
    while (low < high) {
      const size_t middle = low + (high - low) / 2;
      if (report_of(middle).verdict == Verdict::Clean) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return high;
  }

  int replayed() const { return replayed_; }

 private:
  const std::vector<StepTraces>& steps_;
  const Settings& settings_;
  std::map<size_t, Report> reports_;
  int replayed_ = 0;
};

}  // namespace

Report bisect_steps(const std::vector<TraceFile>& files, const Settings& settings) {
  const std::vector<StepTraces> steps = steps_of(files);
  if (steps.empty()) {
    return {};
  }
  StepSearch search(steps, settings);
  // A bad loss need not harm later steps, so a binary search alone could miss it.
  size_t chosen =
      std::min<size_t>(std::ranges::find_if(steps, has_failed) - steps.begin(), steps.size() - 1);
  if (chosen > 0 && search.report_of(chosen).verdict != Verdict::Clean &&
      search.report_of(chosen - 1).verdict != Verdict::Clean) {
    chosen = search.first_bad(0, chosen - 1);
  }
  Report report = search.report_of(chosen);

  // If this trace does not show its failure but that of the next failed step does, report that one.
  const auto later = std::find_if(steps.begin() + chosen + 1, steps.end(), has_failed);
  if (report.verdict != Verdict::Found && later != steps.end() &&
      search.report_of(later - steps.begin()).verdict == Verdict::Found) {
    const bool unexplained = report.verdict == Verdict::Inconclusive;
    report = search.report_of(later - steps.begin());
    if (unexplained) {
      report.notes.push_back(cat("step ", number_of(steps[chosen]),
                                 " failed earlier, but its trace does not show why"));
    }
  }
  if (chosen > 0 && report.verdict != Verdict::Clean &&
      number_of(steps[chosen - 1]) < number_of(steps[chosen])) {
    report.last_clean_step = number_of(steps[chosen - 1]);
  }
  report.traces_replayed = search.replayed();
  return report;
}

}  // namespace nanhunt
