#include "spike/outliers.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "spike/row_shares.h"

namespace nanhunt {
namespace {

// How many times the last outlier must exceed the first ordinary row.
constexpr double kGapInLoss = 4;
// Ordinary rows leave such a gap by chance, so it counts only for rows far above the usual loss.
constexpr double kNarrowGap = 2;
constexpr double kFarAbove = 10;
constexpr double kGapInGradient = 3;
constexpr double kGapInInput = 5;

// The rows by falling score.
class Ranking {
 public:
  explicit Ranking(std::vector<double> scores) : scores_(std::move(scores)), rows_(scores_.size()) {
    std::ranges::replace_if(
        scores_, [](double score) { return !std::isfinite(score); }, 0);
    std::iota(rows_.begin(), rows_.end(), 0);
    std::ranges::stable_sort(rows_, std::greater<>(), [&](int64_t row) { return scores_[row]; });
    std::vector<double> sizes = scores_;
    std::ranges::transform(sizes, sizes.begin(), [](double score) { return std::fabs(score); });
    typical_ = quantile(sizes, 0.4);
  }

  // More than a third of the batch is not a few rows.
  size_t most() const { return (rows_.size() + 1) / 3; }
  double score(size_t rank) const { return scores_[rows_[rank]]; }
  double typical() const { return typical_; }
  // The ratio of the scores on either side of the first `count` rows. The divisor is at least the
  // typical score.
  double gap_after(size_t count) const {
    return score(count - 1) / std::max({score(count), typical_, 1e-300});
  }

  // The first rows, `least` to `limit` of them, up to the widest gap; none if that is too narrow.
  std::vector<int64_t> apart(size_t least, size_t limit, double gap) const {
    size_t best = 0;
    for (size_t count = least; count <= std::min(limit, most()); ++count) {
      if (gap_after(count) >= gap) {
        best = count;
        gap = gap_after(count);
      }
    }
    std::vector<int64_t> found(rows_.begin(), rows_.begin() + static_cast<int64_t>(best));
    std::ranges::sort(found);
    return found;
  }

  // The other rows, as replacements: from the median down, and then those above it.
  std::vector<int64_t> replacements(const std::vector<int64_t>& rows) const {
    std::vector<int64_t> others = rows_;
    std::erase_if(others, [&](int64_t row) { return std::ranges::binary_search(rows, row); });
    std::rotate(others.begin(), others.begin() + (std::ssize(others) - std::ssize(rows)) / 2,
                others.end());
    return others;
  }

 private:
  std::vector<double> scores_;
  std::vector<int64_t> rows_;
  double typical_ = 0;
};

class OutlierSearch {
 public:
  OutlierSearch(SpikeStep& step, Batch batch) : step_(step), found_{std::move(batch)} {}

  std::optional<Outliers> run() {
    const std::vector<int64_t> by_effect = step_.is_of_gradient() ? by_gradient() : by_loss();
    const std::vector<int64_t> by_size = by_input();
    // A corrupt row may happen to be predicted well, and is an outlier all the same.
    std::vector<int64_t> both;
    std::ranges::set_union(by_effect, by_size, std::back_inserter(both));
    const bool overlap = both.size() < by_effect.size() + by_size.size();
    if (!overlap && !by_effect.empty()) {
      const Input* input = std::exchange(found_.input, nullptr);
      if (holds(by_effect, true)) {
        return found_;
      }
      found_.input = input;
    }
    // Under batch norm, a row of large inputs spoils the others and has an ordinary loss itself.
    if (!by_size.empty() && holds(overlap ? both : by_size, overlap)) {
      return found_;
    }
    return std::nullopt;
  }

 private:
  double ordinary_rise() const { return std::min(2.5 * step_.level().noise, step_.rise() / 3); }

  std::vector<int64_t> by_loss() {
    const RowShares shares = shares_of_loss(step_.replay, found_.batch, step_.losses());
    const double weight = step_.weight_of_losses();
    if (shares.own.empty() || step_.loss() == 0) {
      return {};
    }
    // A long row adds more to the loss without being any worse.
    std::vector<double> excess(shares.own.size());
    for (size_t row = 0; row < excess.size(); ++row) {
      parts_.push_back(weight * shares.own[row] / step_.loss());
      excess[row] =
          weight * (shares.own[row] - shares.if_equal[row] * step_.level().usual / step_.loss());
    }
    const Ranking& ranking = ranking_.emplace(excess);
    // The fewest rows without which the rise would be ordinary.
    size_t least = 0;
    const auto count = static_cast<double>(excess.size());
    for (double rise = step_.rise();
         least <= ranking.most() &&
         rise * count / (count - static_cast<double>(least)) > ordinary_rise();) {
      rise -= ranking.score(least++);
    }
    if (least == 0 || least > ranking.most()) {
      return {};
    }
    // Further rows may count if they are like the last one, or would be noticed by themselves.
    size_t limit = least;
    while (limit < ranking.most() && (ranking.gap_after(limit) < kNarrowGap ||
                                      ranking.score(limit) > 2 * step_.level().noise)) {
      ++limit;
    }
    std::vector<int64_t> rows = ranking.apart(least, limit, kNarrowGap);
    const bool is_clear = !rows.empty() && (ranking.gap_after(rows.size()) >= kGapInLoss ||
                                            ranking.score(rows.size() - 1) * count >=
                                                kFarAbove * std::fabs(step_.level().usual));
    return is_clear ? rows : std::vector<int64_t>{};
  }

  std::vector<int64_t> by_gradient() {
    const auto norm_of = [&](const Output& output) {
      const auto norm = step_.gradient_norms().find(parameter_of(output));
      const bool is_known =
          output.role == OutputRole::Gradient && norm != step_.gradient_norms().end();
      return is_known ? norm->second : -1;
    };
    const Output& largest = *std::ranges::max_element(step_.trace.outputs, {}, norm_of);
    const std::vector<double> norms = shares_of_gradient(step_.replay, found_.batch, largest.view);
    const double squares = std::inner_product(norms.begin(), norms.end(), norms.begin(), 0.0);
    if (!(squares > 0)) {
      return {};
    }
    for (const double norm : norms) {
      parts_.push_back(norm * norm / squares);
    }
    return ranking_.emplace(norms).apart(1, SIZE_MAX, kGapInGradient);
  }

  std::vector<int64_t> by_input() {
    std::vector<int64_t> rows;
    double widest = kGapInInput;
    for (const Batch::Part& part : found_.batch.parts) {
      const View& view = part.input->view;
      if (!is_float(step_.trace.type(view).dtype) || !step_.trace.extent(view.value).is_whole()) {
        continue;
      }
      const Floats elements(step_.replay.backend(), step_.replay.read(view));
      const std::vector<int32_t> labels = part.rows();
      std::vector<double> sizes(found_.batch.size);
      double extreme = 0;
      for (int64_t at = 0; at < elements.size(); ++at) {
        sizes[labels[at]] = std::max(sizes[labels[at]], std::fabs(elements[at]));
        extreme = std::fabs(elements[at]) > std::fabs(extreme) ? elements[at] : extreme;
      }
      const Ranking ranking(sizes);
      // Ignore an input whose other rows are all 0, such as a flag.
      if (std::vector<int64_t> own = ranking.apart(1, SIZE_MAX, widest);
          !own.empty() && ranking.score(own.size()) > 0) {
        rows = std::move(own);
        widest = ranking.gap_after(rows.size());
        found_.input = part.input;
        found_.extreme = extreme;
        found_.typical_size = ranking.score(rows.size());
        ranking_ = ranking_.value_or(ranking);
      }
    }
    return rows;
  }

  // Whether replacing the rows removes two thirds of the spike. If no replay can tell, their shares
  // of the loss or gradient decide.
  bool holds(const std::vector<int64_t>& rows, bool have_effect) {
    if (!ranking_ || rows.size() > ranking_->most()) {
      return false;
    }
    found_.rows = rows;
    found_.share.reset();
    for (const int64_t row : have_effect ? rows : std::vector<int64_t>{}) {
      found_.share = found_.share.value_or(0) + parts_[row];
    }
    std::optional<WhatIf> edits =
        found_.batch.with_rows_replaced(step_.replay, rows, ranking_->replacements(rows));
    found_.without = !edits ? Measured{std::nullopt, "no other sample can stand in for them"}
                     : step_.is_of_gradient() ? step_.gradient_norm_with(std::move(*edits))
                                              : step_.loss_with(std::move(*edits));
    const std::optional<double> without = found_.without.value;
    if (!without) {
      return have_effect && (!step_.is_of_gradient() || found_.share > 0.9);
    }
    const Spike& spike = step_.spike;
    return *without <= spike.usual + (spike.value - spike.usual) / 3;
  }

  SpikeStep& step_;
  Outliers found_;
  std::optional<Ranking> ranking_;
  std::vector<double> parts_;  // Each row's part of the loss or gradient.
};

// Whether a change to the first row reaches the loss of the others; empty if that cannot be told.
std::optional<bool> rows_interact(SpikeStep& step, const Batch& batch) {
  std::optional<WhatIf> edits = batch.with_rows_replaced(step.replay, {0}, {batch.size - 1});
  if (!edits || !step.loss_with(*edits).value) {
    return std::nullopt;
  }
  Replay changed(step.replay, std::move(*edits));
  const std::vector<double> before = shares_of_loss(step.replay, batch, step.losses()).own;
  const std::vector<double> after = shares_of_loss(changed, batch, step.losses()).own;
  if (before.size() < 3 || after.size() != before.size()) {
    return true;
  }
  // A mean over the elements that count may scale all rows alike.
  const double total_before = std::accumulate(before.begin() + 1, before.end(), 0.0);
  const double total_after = std::accumulate(after.begin() + 1, after.end(), 0.0);
  double moved = 0;
  for (size_t row = 1; row < before.size(); ++row) {
    moved += std::fabs(before[row] / total_before - after[row] / total_after);
  }
  return moved > 1e-5;
}

}  // namespace

std::optional<Outliers> find_outliers(SpikeStep& step) {
  const Batch batch = Batch::of(step.trace);
  if (batch.size < 2 || !(step.is_of_loss() || step.is_of_gradient())) {
    return std::nullopt;
  }
  if (std::optional<Outliers> found = OutlierSearch(step, batch).run()) {
    return found;
  }
  // A recorder takes the first axis for the rows, unless it is told. In a time-major batch that
  // axis is time, along which the model mixes, while it keeps the second apart.
  const Batch time_major = batch.along_second_axis(step.trace);
  std::optional<Outliers> found =
      time_major.size > 2 ? OutlierSearch(step, time_major).run() : std::nullopt;
  if (!found || rows_interact(step, time_major) != false || rows_interact(step, batch) != true) {
    return std::nullopt;
  }
  return found;
}

}  // namespace nanhunt
