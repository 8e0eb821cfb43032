#include "diff/diff.h"

#include <utility>

#include "diff/diff_step.h"
#include "diff/steps.h"
#include "finding/wording.h"

#include "trace/read.h"

namespace nanhunt {
namespace {

class RunComparison {
 public:
  RunComparison(const Both<std::string>& paths, const Settings& settings) : settings_(settings) {
    diff_.runs = paths;
    runs_ = {run_at(paths[kA], diff_.notes), run_at(paths[kB], diff_.notes)};
  }

  RunDiff run() {
    const std::vector<std::vector<TracePair>> steps = common_steps(runs_, diff_.notes);
    if (steps.empty()) {
      give_up(cat("no step is in both: A has ", kept_steps(runs_[kA]), ", and B has ",
                  kept_steps(runs_[kB])));
    }
    for (auto step = steps.begin(); step != steps.end() && diff_.verdict < DiffVerdict::Different;
         ++step) {
      compare_step(*step);
    }
    for (const size_t side : kSides) {
      const std::optional<int64_t> failed = runs_[side].failed_step();
      const auto is_failed_step = [&](const std::vector<TracePair>& ranks) {
        return ranks[0][side]->summary.step == failed;
      };
      if (diff_.verdict < DiffVerdict::Different && failed && runs_[side].log &&
          std::ranges::none_of(steps, is_failed_step)) {
        give_up(cat("no step that both kept differs, but ", kSideNames[side], " failed at step ",
                    *failed, ", which only one has a trace of"));
      }
    }
    if (settings_.profile && shown_.side_by_side) {
      diff_.ops = shown_.side_by_side();
    }
    return diff_;
  }

 private:
  struct Rank {
    std::shared_ptr<StepPair> last;
    KnownNames names;
  };

  void give_up(std::string reason) {
    diff_.verdict = DiffVerdict::Inconclusive;
    diff_.why_inconclusive = std::move(reason);
  }

  // The traces are checked against their hashes only once they are known to belong together.
  StepDiff compare_traces(const TracePair& files, Rank& rank) const {
    Both<Trace> traces = {read_trace(files[kA]->path), read_trace(files[kB]->path)};
    const Traces read = {&traces[kA], &traces[kB]};
    Pairing pairing = pair_up(read, rank.names);
    if (const std::string reason = why_unrelated(read, pairing); !reason.empty()) {
      return {.verdict = DiffVerdict::Inconclusive, .why_inconclusive = reason};
    }
    // The pairing points at the traces' inputs, which a move leaves where they are.
    const std::shared_ptr<StepPair> earlier = std::exchange(
        rank.last, std::make_shared<StepPair>(
                       Both<std::shared_ptr<Session>>{
                           std::make_shared<Session>(std::move(traces[kA]), settings_),
                           std::make_shared<Session>(std::move(traces[kB]), settings_)},
                       std::move(pairing)));
    const bool is_next = earlier && earlier->trace(kA).summary.step + 1 == files[kA]->summary.step;
    return diff_step(*rank.last, {.previous = is_next ? earlier.get() : nullptr,
                                  .is_seen = earlier != nullptr,
                                  .has_rounding = diff_.verdict == DiffVerdict::Rounding});
  }

  void compare_step(const std::vector<TracePair>& ranks) {
    const int64_t step = ranks[0][kA]->summary.step;
    // A rank's own difference says more than what reached it from another.
    const auto weight = [](const StepDiff& each) {
      return each.first ? (each.is_from_peers ? 3 : 4)
                        : std::min(static_cast<int>(each.verdict), 2);
    };
    ComparedStep& compared = diff_.steps.emplace_back(ComparedStep{.step = step});
    for (const TracePair& files : ranks) {
      Rank& rank = ranks_[files[kA]->summary.rank];
      StepDiff found = compare_traces(files, rank);
      for (const std::string& note : found.notes) {
        if (std::ranges::count(diff_.notes, note) == 0) {
          diff_.notes.push_back(note);
        }
      }
      if (&files == ranks.data() || weight(found) > weight(shown_)) {
        shown_ = std::move(found);
        compared.verdict = shown_.verdict;
        compared.drift = shown_.side_by_side ? rank.last->drift : 0;
        diff_.traces = {files[kA]->path, files[kB]->path};
        diff_.rank = files[kA]->summary.rank;
        diff_.world_size = files[kA]->summary.world_size;
      }
    }
    diff_.verdict = std::max(diff_.verdict, shown_.verdict);
    diff_.first = shown_.first;
    diff_.why_inconclusive = shown_.first ? "" : shown_.why_inconclusive;
  }

  const Settings& settings_;
  Both<Run> runs_;
  std::map<int64_t, Rank> ranks_;
  StepDiff shown_;
  RunDiff diff_;
};

}  // namespace

RunDiff diff_runs(const Both<std::string>& paths, const Settings& settings) {
  return RunComparison(paths, settings).run();
}

}  // namespace nanhunt
