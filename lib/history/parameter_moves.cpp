#include <algorithm>
#include <cmath>

#include "history/moves.h"

namespace nanhunt {
namespace {

constexpr size_t kLevelSamples = 8;
constexpr size_t kNoiseSamples = 16;
constexpr ptrdiff_t kLastSamples = 4;
constexpr double kNoiseMargin = 2.5;
// A norm that starts at 0 grows like t, or like t^2 under a warm-up. A move must be faster than
// t^3.
constexpr double kPowerOfTime = 3;
constexpr int64_t kLeastStepsAtZero = 8;
constexpr int64_t kRecentSteps = 32;
constexpr size_t kMostListed = 5;
constexpr double kLeastGradualFactor = 1.1;

struct MoveRule {
  Measure measure;
  double sign;
  // The factors from the usual norm at which a move begins, and that it must reach.
  double begins;
  double reaches;
  double reaches_in_quiet_run;
  // This share of a large parameter's norm is added to each, so that 0 has a ratio.
  double offset_share;
};

// When all parameters move, small ones such as biases change by the largest factor. So a small one
// has to move much further.
constexpr MoveRule kWeightsGrow = {Measure::ParameterNorm, 1, 1.05, 1.1, 10, 1};
constexpr MoveRule kSmallWeightsGrow = {Measure::ParameterNorm, 1, 2, 4, 100, 0.02};
constexpr MoveRule kWeightsShrink = {Measure::ParameterNorm, -1, 2, 3, INFINITY, 0.02};
constexpr MoveRule kGradientsGrow = {Measure::GradientNorm, 1, 3, 5, 100, 0.05};

using NamedCurves = std::map<std::string, Curve>;

// A share of a large norm: the upper quartile at the step where that is lowest, since a divergence
// lifts all norms.
double offset_of(const NamedCurves& curves, double share) {
  std::map<int64_t, std::vector<double>> by_step;
  for (const auto& [name, curve] : curves) {
    for (const auto& [step, norm] : curve) {
      if (std::isfinite(norm)) {
        by_step[step].push_back(norm);
      }
    }
  }
  double least = INFINITY;
  for (auto& [step, norms] : by_step) {
    std::ranges::sort(norms);
    const double large = norms[norms.size() * 3 / 4];
    least = large > 0 ? std::min(least, large) : least;
  }
  return std::isinf(least) ? 1 : std::max(share * least, 1e-300);
}

// The samples of one parameter's norm. A height is its logarithm, in the rule's direction.
class NormSamples {
 public:
  NormSamples(std::string name, const Curve& curve, const MoveRule& rule, double offset)
      : name_(std::move(name)), points_(finite_part(curve)), rule_(&rule), offset_(offset) {
    for (const CurvePoint& point : points_) {
      heights_.push_back(rule.sign * std::log(std::fabs(point.value) + offset));
    }
    const auto last = heights_.end() - std::min(std::ssize(heights_), kLastSamples);
    peak_ = std::max_element(last, heights_.end()) - heights_.begin();
  }

  size_t size() const { return points_.size(); }
  int64_t step(size_t at) const { return points_[at].step; }
  // The first sample that is not before the step, or else size().
  size_t index_of(int64_t step) const {
    return std::ranges::lower_bound(points_, step, {}, &CurvePoint::step) - points_.begin();
  }
  double rise(size_t from, size_t to) const { return heights_[to] - heights_[from]; }
  double rise_at(size_t at) const { return rise(usual_before(at), at); }
  double rise_to_peak(size_t at) const { return rise(usual_before(at), peak_); }

  // The median of the samples before that one.
  size_t usual_before(size_t at) const {
    std::vector<size_t> indexes;
    for (size_t index = at - std::min(at, kLevelSamples); index < at; ++index) {
      indexes.push_back(index);
    }
    std::ranges::stable_sort(indexes, {}, [&](size_t index) { return heights_[index]; });
    return indexes[indexes.size() / 2];
  }

  // The earliest sample from which the norm stays away from what was usual before.
  std::optional<size_t> onset(const RunEvent& event) const {
    const double needed =
        std::log(event.kind == "end" ? rule_->reaches_in_quiet_run : rule_->reaches);
    const int64_t recent = event.since.value_or(event.step) - kRecentSteps;
    for (size_t at = peak_ - std::min(peak_, kMostSamples) + 1; at <= peak_; ++at) {
      // A move long ago, to a level that has held since, did not lead to the event.
      const bool matters = step(at) >= recent || rise(at, peak_) >= std::log(rule_->begins);
      if (matters && rise_to_peak(at) >= needed && stays_away_from(at)) {
        return at;
      }
    }
    return std::nullopt;
  }

  MovedParameter moved(size_t from, size_t to) const {
    return {name_, points_[from].value, points_[to].value, points_};
  }

 private:
  // Far more than a recorder keeps. The search is quadratic.
  static constexpr size_t kMostSamples = 256;

  double age(size_t at) const { return static_cast<double>(step(at) - step(0) + 1); }

  // Measured by the falls alone, since noise falls as far as it rises and a trend does not.
  double noise_before(size_t at) const {
    std::vector<double> falls = {0};
    for (size_t index = at - std::min(at, kNoiseSamples) + 1; index < at; ++index) {
      falls.push_back(rise(index, index - 1));
    }
    std::ranges::sort(falls, std::greater<>());
    return falls[falls.size() / 10];
  }

  bool stays_away_from(size_t at) const {
    const size_t usual = usual_before(at);
    if (std::fabs(points_[usual].value) < offset_ && age(at) <= kLeastStepsAtZero) {
      return false;
    }
    const double least = std::max(std::log(rule_->begins), kNoiseMargin * noise_before(at));
    const double usual_age = age(at - (std::min(at, kLevelSamples) + 1) / 2);
    const auto is_away = [&](size_t index) {
      return rise(usual, index) > std::max(least, kPowerOfTime * std::log(age(index) / usual_age));
    };
    size_t returns = 0;
    for (size_t index = at; index < peak_; ++index) {
      returns += is_away(index) ? 0 : 1;
    }
    return is_away(at) && is_away(peak_) && 4 * returns <= peak_ - at;
  }

  std::string name_;
  Curve points_;
  std::vector<double> heights_;
  const MoveRule* rule_;
  double offset_;
  size_t peak_ = 0;  // The highest of the last few.
};

std::vector<NormSamples> samples_of(const NamedCurves& curves, const MoveRule& rule, int64_t last) {
  const double offset = offset_of(curves, rule.offset_share);
  std::vector<NormSamples> all;
  for (const auto& [name, curve] : curves) {
    all.emplace_back(name, between(curve, -kLargestStep, last), rule, offset);
  }
  return all;
}

using Ranking = std::multimap<double, MovedParameter, std::greater<>>;

ParameterMove with_parameters(ParameterMove move, const Ranking& ranking) {
  move.count = std::ssize(ranking);
  if (move.kind == MoveKind::First && move.count > 1 &&
      move.count > std::max(move.total / 4, std::min<int64_t>(move.total / 2, 2))) {
    move.kind = MoveKind::Together;
  }
  for (const auto& [rise, parameter] : ranking) {
    if (move.parameters.size() < kMostListed) {
      move.parameters.push_back(parameter);
    }
  }
  return move;
}

std::optional<ParameterMove> first_move(const RunEvent& event, const NamedCurves& curves,
                                        const MoveRule& rule) {
  const std::vector<NormSamples> all = samples_of(curves, rule, event.step);
  std::optional<ParameterMove> move;
  double leading_rise = 0;
  for (const NormSamples& samples : all) {
    const std::optional<size_t> at = samples.onset(event);
    if (at && (!move || std::pair(samples.step(*at), -samples.rise_at(*at)) <
                            std::pair(move->step, -leading_rise))) {
      move = {MoveKind::First, rule.measure, samples.step(*at - 1), samples.step(*at), 0,
              std::ssize(all)};
      leading_rise = samples.rise_at(*at);
    }
  }
  if (!move) {
    return std::nullopt;
  }
  // Noise decides which of several parameters crosses the limit first. So one that is half way
  // there counts as moving at the same step, and after a small move so does one that follows a
  // sample later.
  const double enough = std::min(leading_rise / 2, std::log(rule.begins));
  const bool is_small = leading_rise < 2 * std::log(rule.begins);
  Ranking ranking;
  for (const NormSamples& samples : all) {
    const size_t at = samples.index_of(move->step);
    if (at == 0 || at == samples.size() || samples.step(at) != move->step) {
      continue;
    }
    const size_t usual = samples.usual_before(at);
    const bool follows =
        is_small && at + 1 < samples.size() && samples.rise(usual, at + 1) >= 1.5 * enough;
    if ((follows || samples.rise_at(at) >= enough) && samples.rise_to_peak(at) >= enough) {
      ranking.emplace(samples.rise_at(at), samples.moved(usual, at));
    }
  }
  return ranking.empty() ? std::nullopt : std::optional(with_parameters(*move, ranking));
}

// The weights that grew most while a measure climbed. A climb may also end in a jump.
std::optional<ParameterMove> gradual_move(const RunEvent& event, const NamedCurves& weights) {
  ParameterMove move{MoveKind::Gradual, Measure::ParameterNorm, 0, 0, 0, std::ssize(weights)};
  Ranking ranking;
  for (const NormSamples& samples : samples_of(weights, kWeightsGrow, event.step)) {
    const size_t from = samples.index_of(std::min(*event.since, event.step - kRecentSteps));
    const size_t to = samples.size() - 1;
    if (from < samples.size() && samples.rise(from, to) >= std::log(kLeastGradualFactor)) {
      ranking.emplace(samples.rise(from, to), samples.moved(from, to));
      move.after = samples.step(from);
      move.step = samples.step(to);
    }
  }
  return ranking.empty() ? std::nullopt : std::optional(with_parameters(move, ranking));
}

// The gradients that were finite until the event itself.
std::optional<ParameterMove> move_to_nonfinite(const RunEvent& event,
                                               const NamedCurves& gradients) {
  ParameterMove move{MoveKind::First,      Measure::GradientNorm, 0, event.step, 0,
                     std::ssize(gradients)};
  Ranking ranking;
  for (const auto& [name, whole] : gradients) {
    const Curve curve = between(whole, -kLargestStep, event.step);
    const Curve finite = finite_part(curve);
    if (!finite.empty() && curve.back().step == event.step && !std::isfinite(curve.back().value)) {
      ranking.emplace(0, MovedParameter{name, finite.back().value, curve.back().value, curve});
      move.after = finite.back().step;
    }
  }
  // If most gradients hold NaN, none of them stands out.
  const bool are_few = !ranking.empty() && 2 * ranking.size() <= gradients.size();
  return are_few ? std::optional(with_parameters(move, ranking)) : std::nullopt;
}

}  // namespace

std::vector<ParameterMove> moves_before(const RunEvent& event, const ParameterCurves& norms) {
  std::vector<ParameterMove> moves;
  const auto add = [&](std::optional<ParameterMove> move) {
    if (move) {
      moves.push_back(std::move(*move));
    }
  };
  for (const MoveRule* rule : {&kWeightsGrow, &kSmallWeightsGrow, &kWeightsShrink}) {
    add(first_move(event, norms.weights, *rule));
  }
  std::ranges::stable_sort(moves, {}, &ParameterMove::step);
  moves.resize(std::min<size_t>(moves.size(), 1));
  add(first_move(event, norms.gradients, kGradientsGrow));
  // A step's weights come before its gradients, so they win a tie.
  std::ranges::stable_sort(moves, {}, &ParameterMove::step);
  if (moves.empty()) {
    add(event.since ? gradual_move(event, norms.weights)
                    : move_to_nonfinite(event, norms.gradients));
  }
  return moves;
}

}  // namespace nanhunt
