#include "spike/attention_growth.h"

#include <algorithm>

namespace nanhunt {
namespace {

// Healthy runs reach scores of some tens, and their softmax may be sharp too.
constexpr double kLargeScore = 50;
constexpr double kSaturatedRows = 0.5;
constexpr double kGrownWeights = 1.25;
// With scores this large, slight growth and one saturated head of many are enough.
constexpr double kHugeScore = 300;
constexpr double kGrowingWeights = 1.05;
constexpr double kRowsOfOneHead = 0.01;
// If the history shows no growth, more rows must saturate: a pretrained model may have a sharp
// head.
constexpr double kRowsOfSomeHeads = 0.2;
constexpr int64_t kStepsInARow = 3;

// Of the projections, the one that has grown most since the loss was last at its best.
std::optional<WeightGrowth> growth_of_projections(SpikeStep& step, const Attention& attention) {
  constexpr int64_t kLeastSteps = 48;
  const int64_t since = std::min(step.spike.since, step.trace.summary.step - kLeastSteps);
  std::optional<WeightGrowth> most;
  for (const Input* weights : attention.projections) {
    const auto norms = earlier_norms(step.trace, &EarlierStep::parameter_norms, weights->name);
    if (norms.size() < 2) {
      continue;
    }
    const auto first = std::ranges::find_if(norms.rbegin(), std::prev(norms.rend()),
                                            [&](const auto& norm) { return norm.first <= since; });
    // Use the history's last norm and not this step's, so that overwritten weights do not count.
    const WeightGrowth own{weights, first->first, first->second, norms.back().second};
    if (!most || own.now * most->first > most->now * own.first) {
      most = own;
    }
  }
  return most;
}

// Whether the steps before this one were already worse than the run has been.
bool was_climbing(const SpikeStep& step) {
  constexpr int64_t kSteps = 8;
  const int64_t now = step.trace.summary.step;
  const double lately = quantile(losses_between(step.trace, now - kSteps, now), 0.5);
  return std::ranges::any_of(step.trace.history, [&](const EarlierStep& earlier) {
    return earlier.step >= 2 * kSteps && earlier.step % kSteps == 0 &&
           earlier.step < now - kSteps &&
           lately > LossLevel::before(step.trace, earlier.step).ceiling();
  });
}

}  // namespace

std::optional<GrownAttention> find_grown_attention(SpikeStep& step) {
  const std::optional<Attention> attention = find_sharpest_attention(step.replay);
  if (!attention || attention->largest_score < kLargeScore) {
    return std::nullopt;
  }
  const bool is_huge = attention->largest_score >= kHugeScore;
  std::optional<WeightGrowth> growth = growth_of_projections(step, *attention);
  if (growth && growth->now < (is_huge ? kGrowingWeights : kGrownWeights) * growth->first) {
    // The weights have not grown. A gain or the inputs may have, which is likely only in a climb.
    if (!is_huge || !step.spike.is_climb) {
      return std::nullopt;
    }
    growth.reset();
  }
  if (attention->saturated < (!is_huge ? kSaturatedRows
                              : growth ? kRowsOfOneHead
                                       : kRowsOfSomeHeads)) {
    return std::nullopt;
  }
  // The first sign of a climb may be a few high steps in a row, which no one batch explains.
  const bool has_lasted = growth && step.trace.summary.step - step.spike.since >= kStepsInARow;
  return GrownAttention{*attention, growth,
                        was_climbing(step) || (is_huge && (has_lasted || step.is_of_gradient()))};
}

}  // namespace nanhunt
