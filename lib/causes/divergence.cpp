#include <algorithm>

#include "causes/optimizer_origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

constexpr double kFactor = 1e3;
constexpr double kFactorInHalf = 30;  // float16 overflows before it grows more.
constexpr double kWeightFactor = 3;

using Series = std::vector<std::pair<int64_t, double>>;

struct Growth {
  Series points;  // From the step at which it began.
  double factor = 1;
  // How often it more than doubled in one step.
  int rises = 0;
};

Series series_of(const std::vector<EarlierStep>& history,
                 std::optional<double> EarlierStep::*field) {
  Series series;
  for (const EarlierStep& step : history) {
    if (const std::optional<double> value = step.*field;
        value && std::isfinite(*value) && *value != 0) {
      series.emplace_back(step.step, std::fabs(*value));
    }
  }
  return series;
}

Growth growth_of(const Series& series) {
  if (series.size() < 2) {
    return {};
  }
  // Noise makes single values very small, so the healthy level is a low quantile, not the least.
  std::vector<double> sorted;
  sorted.reserve(series.size());
  for (const auto& point : series) {
    sorted.push_back(point.second);
  }
  std::ranges::sort(sorted);
  const double level = std::max(
      sorted[sorted.size() / 4 * (sorted.front() == series.front().second ? 0 : 1)], 1e-30);
  auto start = series.end() - 1;
  while (start != series.begin() &&
         (start->second > 2 * level || std::prev(start)->second < start->second / 2)) {
    --start;
  }
  Growth growth{{start, series.end()}, series.back().second / std::max(start->second, level), 0};
  for (size_t i = 1; i < growth.points.size(); ++i) {
    growth.rises += growth.points[i].second > 2 * growth.points[i - 1].second ? 1 : 0;
  }
  // A slow, long climb counts as well.
  if (growth.points.size() > 8) {
    growth.rises = std::max(growth.rises, 2);
  }
  return growth;
}

std::map<std::string, double> parameter_norms(Replay& replay) {
  std::map<std::string, double> norms;
  for (const Input& input : replay.trace().inputs) {
    const Excerpt* excerpt = replay.trace().excerpt_of(input.view.value);
    if (input.role == InputRole::Parameter && excerpt != nullptr && excerpt->norm) {
      norms[input.name] = *excerpt->norm;
    } else if (input.role == InputRole::Parameter) {
      double squares = 0;
      for (const double value : replay.read(input.view).values()) {
        squares += std::isfinite(value) ? value * value : 0;
      }
      norms[input.name] = std::sqrt(squares);
    }
  }
  return norms;
}

std::string describe_parameters(const std::map<std::string, double>& norms,
                                const std::vector<EarlierStep>& history) {
  std::vector<std::pair<std::string, double>> largest(norms.begin(), norms.end());
  std::ranges::stable_sort(largest, std::greater<>(),
                           [](const auto& entry) { return entry.second; });
  largest.resize(std::min<size_t>(largest.size(), 3));
  std::vector<std::string> parts;
  for (const auto& entry : largest) {
    const auto earlier = std::ranges::find_if(history, [&](const EarlierStep& step) {
      return step.parameter_norms.contains(entry.first);
    });
    const std::string before =
        earlier == history.end() ? ""
                                 : cat(", from ", number(earlier->parameter_norms.at(entry.first)),
                                       " at step ", earlier->step);
    parts.push_back(cat(entry.first, " (norm ", number(entry.second), before, ")"));
  }
  return "the largest parameters are now " + listed(parts);
}

}  // namespace

std::optional<Explanation> divergence(RuleContext& context) {
  if (!context.overflowed() || context.is(Primitive::Constant)) {
    return std::nullopt;
  }
  const std::vector<EarlierStep>& history = context.trace.history;
  if (history.empty()) {
    return std::nullopt;
  }
  const std::map<std::string, double> norms = parameter_norms(context.replay);
  Series weights = series_of(history, &EarlierStep::parameter_norm);
  if (!norms.empty()) {
    weights.emplace_back(context.trace.summary.step, total_norm(norms));
  }
  const Growth of_weights = growth_of(weights);
  const Growth of_loss = growth_of(series_of(history, &EarlierStep::loss));

  // One outlying batch also lifts the loss, but for one step, and without the weights.
  const double enough = context.dtype() == DType::Float16 ? kFactorInHalf : kFactor;
  const bool loss_ran_away =
      of_loss.factor >= enough && (of_loss.rises >= 2 || of_weights.factor >= kWeightFactor);
  if (!loss_ran_away && of_weights.factor < enough) {
    return std::nullopt;
  }
  const Growth& growth = loss_ran_away ? of_loss : of_weights;
  const auto [first_step, first] = growth.points.front();
  const auto [last_step, last] = growth.points.back();
  const double rate = std::pow(
      growth.factor, 1.0 / static_cast<double>(std::max<int64_t>(last_step - first_step, 1)));

  Explanation explanation{
      {.headline = "training diverged: values grew from step to step until they overflowed",
       .label = "is only where it first overflowed: " + context.what_happened(),
       .advice = "Lower the learning rate, warm it up, clip the gradients, or scale the inputs",
       .details = {{"growth_began", static_cast<double>(first_step)}, {"growth_per_step", rate}}},
      {.unprovable = "the growth lies in earlier steps, which the trace does not hold"}};
  explanation.notes.push_back(cat("the growth began at step ", first_step, ": the ",
                                  loss_ran_away ? "loss" : "norm of the parameters", " went from ",
                                  number(first), " to ", number(last), " at step ", last_step,
                                  ", about ", number(rate), " times a step"));
  for (const EarlierStep& step : history) {
    if (step.step >= first_step && step.learning_rate) {
      explanation.details["learning_rate"] = *step.learning_rate;
      explanation.notes.push_back(
          cat("the learning rate at step ", step.step, " was ", number(*step.learning_rate)));
      break;
    }
  }
  explanation.at_origin =
      origin_of_divergence(context.replay, first_step, loss_ran_away && of_loss.rises >= 2);
  if (!norms.empty()) {
    explanation.notes.push_back(describe_parameters(norms, history));
  }
  if (explanation.at_origin) {
    explanation.advice = explanation.at_origin->advice;
  }
  return explanation;
}

}  // namespace nanhunt::rules
