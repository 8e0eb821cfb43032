#include <algorithm>
#include <cmath>
#include <set>
#include <span>

#include "history/moves.h"

namespace nanhunt {
namespace {

constexpr int64_t kStepsSearched = 64;
constexpr ptrdiff_t kPointsBefore = 16;
// Where a rank's steps are thinned, the highest around a step may be among the next points.
constexpr ptrdiff_t kPointsAfter = 3;
// A loss has left the others once it lies above their range by this much of it, and of its top.
constexpr double kOfRange = 2;
constexpr double kOfTop = 0.5;

struct LossRange {
  double high = -std::numeric_limits<double>::infinity();
  double low = std::numeric_limits<double>::infinity();

  bool is_left_by(double loss) const {
    const double margin = std::max(kOfRange * (high - low), kOfTop * std::fabs(high));
    return std::isfinite(high) && !(std::isfinite(loss) && loss <= high + margin);
  }
};

// NaN counts as infinitely high. There is none if the rank's log ends before the step.
std::optional<LossRange> range_around(const Curve& losses, int64_t step) {
  if (losses.empty() || losses.back().step < step || losses.front().step > step) {
    return std::nullopt;
  }
  auto end = std::ranges::upper_bound(losses, step, {}, &CurvePoint::step);
  const auto begin = end - std::min(end - losses.begin(), kPointsBefore);
  end += std::prev(end)->step == step ? 0 : std::min(losses.end() - end, kPointsAfter);
  LossRange range;
  for (const CurvePoint& point : std::span(begin, end)) {
    if (std::isfinite(point.value)) {
      range = {std::max(range.high, point.value), std::min(range.low, point.value)};
    } else if (point.step >= step) {
      range.high = std::numeric_limits<double>::infinity();
    }
  }
  return range;
}

// Each rank is compared with the median rank.
std::optional<RankDeparture> departure_at(int64_t step, const std::map<int64_t, Curve>& losses) {
  std::vector<LossRange> ranges;
  for (const auto& [rank, curve] : losses) {
    if (const std::optional<LossRange> range = range_around(curve, step)) {
      ranges.push_back(*range);
    }
  }
  if (ranges.size() < 2) {
    return std::nullopt;
  }
  std::ranges::sort(ranges, {}, &LossRange::high);
  const LossRange usual = ranges[(ranges.size() - 1) / 2];
  RankDeparture departure{{}, step, 0, usual.high};
  for (const auto& [rank, curve] : losses) {
    for (const CurvePoint& point : between(curve, step, step)) {
      if (usual.is_left_by(point.value)) {
        departure.value = departure.ranks.empty() ? point.value : departure.value;
        departure.ranks.push_back(rank);
        break;
      }
    }
  }
  return departure.ranks.empty() ? std::nullopt : std::optional(departure);
}

int64_t apart_since(int64_t step, int64_t rank, const std::map<int64_t, Curve>& losses) {
  const Curve& own = losses.at(rank);
  for (auto point = std::ranges::lower_bound(own, step, {}, &CurvePoint::step);
       point != own.begin();) {
    const std::optional<RankDeparture> earlier = departure_at((--point)->step, losses);
    if (!earlier || std::ranges::count(earlier->ranks, rank) == 0) {
      break;
    }
    step = point->step;
  }
  return step;
}

}  // namespace

std::optional<RankDeparture> departure_before(const RunEvent& event,
                                              const std::map<int64_t, Curve>& losses) {
  // A spike has the last step with a usual loss. A rank's excess before that step was over by then.
  const int64_t first = event.since ? *event.since - 1 : event.step - kStepsSearched;
  std::set<int64_t> steps;
  for (const auto& [rank, curve] : losses) {
    for (const CurvePoint& point : between(curve, first, event.step)) {
      steps.insert(point.step);
    }
  }
  // A rank that is apart from the start, as with other data, has not left.
  std::set<int64_t> always_apart;
  for (const int64_t step : steps) {
    const std::optional<RankDeparture> found = departure_at(step, losses);
    for (const int64_t rank : found ? found->ranks : std::vector<int64_t>()) {
      if (always_apart.contains(rank)) {
        continue;
      }
      const int64_t began = apart_since(step, rank, losses);
      if (began > losses.at(rank).front().step || began == event.step) {
        return departure_at(began, losses);
      }
      always_apart.insert(rank);
    }
  }
  return std::nullopt;
}

}  // namespace nanhunt
