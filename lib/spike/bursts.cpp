#include "spike/bursts.h"

#include <algorithm>

namespace nanhunt {
namespace {

constexpr int64_t kBurstSteps = 8;
// How far back to compare. The larger gradients of the run's start may have left the second moment.
constexpr int64_t kQuietSteps = 96;
constexpr double kGradientBurst = 3;
// How far a norm moves in a step is noisier than a gradient's norm.
constexpr double kMoveBurst = 10;

using Sizes = std::vector<std::pair<int64_t, double>>;

// The first of the steps just before `last` whose size is `factor` times that of all earlier ones.
std::optional<int64_t> first_burst(const Sizes& sizes, double factor, int64_t last) {
  std::optional<double> largest;
  for (const auto& [at, size] : sizes) {
    if (at > last || at < last - kQuietSteps) {
      continue;
    }
    if (largest && at > last - kBurstSteps && size > factor * *largest) {
      return at;
    }
    // Leave the latest steps out of the baseline, or a growing oscillation would hide itself.
    if (!largest || at <= last - kBurstSteps / 2) {
      largest = std::max(largest.value_or(0), size);
    }
  }
  return std::nullopt;
}

// By how much each step changed the parameter's norm.
Sizes moves_of(const Sizes& norms, bool are_after_update) {
  Sizes moves;
  for (size_t i = 1; i < norms.size(); ++i) {
    if (norms[i].first == norms[i - 1].first + 1) {
      moves.emplace_back(norms[are_after_update ? i : i - 1].first,
                         std::fabs(norms[i].second - norms[i - 1].second));
    }
  }
  return moves;
}

// Whether the history's norms were taken after each update. If so, most parameters still have the
// last norm of the history, and the few that do not were overwritten.
bool are_after_update(const std::map<const Update*, Sizes>& norms) {
  std::vector<double> ratios;
  for (const auto& [update, own] : norms) {
    if (const Sizes moves = moves_of(own, true); moves.size() > 1) {
      ratios.push_back(moves.back().second / moves[moves.size() - 2].second);
    }
  }
  return quantile(ratios, 0.25) < 0.02;
}

// Without gradient norms, the change of a parameter's norm shows a burst. If the rate is unknown
// and nearly all parameters burst, the rate may have changed instead.
Bursts bursts_by_moves(SpikeStep& step, const std::vector<Update>& updates) {
  const Trace& trace = step.trace;
  std::map<const Update*, Sizes> norms;
  for (const Update& update : updates) {
    Sizes& own = norms[&update] =
        earlier_norms(trace, &EarlierStep::parameter_norms, update.parameter->name);
    own.emplace_back(trace.summary.step, step.norm_of(*update.parameter));
  }
  const bool after = are_after_update(norms);
  Bursts bursts;
  for (const auto& [update, own] : norms) {
    // A first moment shows the last update better.
    if (const auto at = first_burst(moves_of(own, after), kMoveBurst, step.spike.since);
        at && !update->divides_first) {
      bursts[update] = *at;
    }
  }
  const bool knows_rate = !trace.history.empty() && trace.history.back().learning_rate;
  return knows_rate || 4 * bursts.size() <= 3 * updates.size() ? bursts : Bursts{};
}

}  // namespace

Bursts find_bursts(SpikeStep& step, const std::vector<Update>& updates) {
  Bursts bursts;
  bool has_gradients = false;
  for (const Update& update : updates) {
    const Sizes norms =
        earlier_norms(step.trace, &EarlierStep::gradient_norms, update.parameter->name);
    has_gradients = has_gradients || !norms.empty();
    if (const auto at = first_burst(norms, kGradientBurst, step.spike.since)) {
      bursts[&update] = *at;
    }
  }
  return has_gradients ? bursts : bursts_by_moves(step, updates);
}

}  // namespace nanhunt
