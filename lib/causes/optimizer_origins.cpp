#include "causes/optimizer_origins.h"

#include <algorithm>

#include "causes/origins.h"

namespace nanhunt {
namespace {

constexpr std::string_view kRate = "learning_rate";
constexpr double kRateJump = 5;
// A jump must exceed this many earlier rates, so that a restarted warm-up is not taken for one.
constexpr size_t kRatesBefore = 8;

OriginExplanation origin_in_setting(std::string_view name, double value, const std::string& wrong,
                                    const std::string& advice) {
  OriginExplanation at_origin{{}, advice};
  at_origin.origin.kind = OriginKind::Setting;
  at_origin.origin.name = name;
  at_origin.origin.value = value;
  at_origin.origin.label = cat("`", name, "` is ", number(value), wrong);
  at_origin.origin.confirmed = {std::nullopt, kEarlierSteps};
  return at_origin;
}

std::vector<std::pair<int64_t, double>> rates_of(const Trace& trace, size_t group = 0) {
  std::vector<std::pair<int64_t, double>> rates;
  for (const EarlierStep& step : trace.history) {
    if (group == 0 ? step.learning_rate.has_value() : group <= step.group_rates.size()) {
      rates.emplace_back(step.step, group == 0 ? *step.learning_rate : step.group_rates[group - 1]);
    }
  }
  if (group > 0) {
    return rates;
  }
  const std::optional<Spike>& spike = trace.summary.spike;
  if (spike && spike->measure == kRate) {
    rates.emplace_back(trace.summary.step, spike->value);
  } else if (const auto now = std::ranges::find(trace.settings, kRate, &Setting::name);
             now != trace.settings.end()) {
    rates.emplace_back(trace.summary.step, now->value);
  }
  return rates;
}

void add_jumps(const Trace& trace, size_t group, std::vector<RateJump>& jumps) {
  const auto rates = rates_of(trace, group);
  std::vector<double> positive;
  for (size_t i = 0; i < rates.size(); ++i) {
    const auto [step, rate] = rates[i];
    const double before = i == 0 ? 0 : rates[i - 1].second;
    const std::span<const double> recent =
        std::span(positive).last(std::min(positive.size(), kRatesBefore));
    const bool leaps = i > 1 && rates[i - 1].first == step - 1 && !recent.empty() &&
                       rate >= kRateJump * std::ranges::max(recent);
    if (leaps || (rate < 0 && before >= 0)) {
      jumps.push_back({step, rate, before, group});
    }
    if (rate > 0) {
      positive.push_back(rate);
    }
  }
}

std::optional<OriginExplanation> bad_schedule(const Trace& trace, int64_t began) {
  for (const RateJump& jump : rate_jumps(trace)) {
    if (jump.rate < 0 || jump.step >= began - 1) {
      return origin_in_rate(trace, jump);
    }
  }
  return std::nullopt;
}

std::optional<OriginExplanation> bad_setting(const Trace& trace) {
  for (const Setting& setting : trace.settings) {
    const bool is_decay =
        setting.name == "momentum" || setting.name == "beta_1" || setting.name == "beta_2";
    if (setting.value < 0 || (is_decay && setting.value >= 1)) {
      return origin_in_setting(
          setting.name, setting.value,
          is_decay ? ", so old gradients never fade" : ", which is negative",
          cat("Set `", setting.name, "` to a value ", is_decay ? "in [0, 1)" : "of at least 0"));
    }
  }
  return std::nullopt;
}

// An adaptive optimizer divides a mean of gradients by the root of a mean of their squares. A
// narrow type loses the squares first, and the update is then divided by epsilon alone.
std::optional<OriginExplanation> lost_second_moment(Replay& replay) {
  const Trace& trace = replay.trace();
  const auto is_moment = [&](const Input& input) {
    return input.role == InputRole::Optimizer && trace.type(input.view).dtype == DType::Float16 &&
           trace.extent(input.view.value).is_whole();
  };
  for (size_t i = 0; i < trace.inputs.size(); ++i) {
    const Input& second = trace.inputs[i];
    // The first moment of the same parameter is the nearest one before it of the same shape.
    const auto first =
        std::find_if(trace.inputs.rend() - static_cast<int64_t>(i), trace.inputs.rend(),
                     [&](const Input& other) {
                       return is_moment(other) && trace.type(other.view) == trace.type(second.view);
                     });
    if (!is_moment(second) || first == trace.inputs.rend()) {
      continue;
    }
    const std::vector<double> means = replay.read(first->view).values();
    const std::vector<double> squares = replay.read(second.view).values();
    int64_t lost = 0;
    for (size_t at = 0; at < means.size(); ++at) {
      const bool would_vanish = means[at] * means[at] < 1e3 * info(DType::Float16).smallest;
      lost += squares[at] == 0 && means[at] != 0 && would_vanish ? 1 : 0;
    }
    const auto is_negative = [](double value) { return value < 0; };
    if (lost > 0 && std::ranges::none_of(squares, is_negative) &&
        std::ranges::any_of(means, is_negative)) {
      const int reader = first_reader_of(trace, second.view.value);
      OriginExplanation at_origin{
          origin_at(trace, OriginKind::State, reader),
          "Keep the weights and the optimizer's state in float32, and use mixed precision for the "
          "forward pass; a lower learning rate does not help"};
      at_origin.origin.name = second.name;
      at_origin.origin.value = 0;
      at_origin.origin.label = cat("`", second.name, "` has rounded to 0 in float16 at ",
                                   counted(lost, "element"), " whose first moment is not 0");
      at_origin.origin.confirmed = {std::nullopt, kEarlierSteps};
      return at_origin;
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<RateJump> rate_jumps(const Trace& trace) {
  std::vector<RateJump> jumps;
  const size_t others = trace.history.empty() ? 0 : trace.history.back().group_rates.size();
  for (size_t group = 0; group <= others; ++group) {
    add_jumps(trace, group, jumps);
  }
  std::ranges::stable_sort(jumps, {}, &RateJump::step);
  return jumps;
}

OriginExplanation origin_in_rate(const Trace& trace, const RateJump& jump) {
  const double latest = rates_of(trace, jump.group).back().second;
  OriginExplanation at_origin =
      jump.rate < 0 ? origin_in_setting(kRate, latest < 0 ? latest : jump.rate,
                                        ", so each update goes uphill",
                                        "Keep the schedule from going below 0: its total may be "
                                        "smaller than the number of steps that the run takes")
                    : origin_in_setting(
                          kRate, jump.rate, cat(", up from ", number(jump.before)),
                          "Remove the jump from the schedule, or restore its state on resuming");
  at_origin.origin.step = jump.step;
  at_origin.origin.label += jump.group == 0 ? "" : cat(", in parameter group ", jump.group);
  return at_origin;
}

std::optional<OriginExplanation> origin_of_divergence(Replay& replay, int64_t began,
                                                      bool overshot) {
  const Trace& trace = replay.trace();
  std::optional<OriginExplanation> at_origin = bad_schedule(trace, began);
  at_origin = at_origin ? at_origin : bad_setting(trace);
  at_origin = at_origin ? at_origin : lost_second_moment(replay);
  const auto rates = rates_of(trace);
  if (at_origin || !overshot || rates.empty()) {
    return at_origin;
  }
  return origin_in_setting(
      kRate, rates.back().second, ", at which each update overshoots more than the last",
      "Lower the learning rate, warm it up, clip the gradients, or scale the inputs");
}

}  // namespace nanhunt
