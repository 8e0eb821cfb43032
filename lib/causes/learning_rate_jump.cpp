#include <algorithm>

#include "causes/optimizer_origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

// A rate that is too high shows within this many steps, though a climb may be noticed much later.
constexpr int64_t kStepsToShow = 16;
constexpr int64_t kStepsToNotice = 128;

// Whether the loss was at its level until the new rate acted, and has been above it from then on.
bool loss_follows(const SpikeContext& context, const RateJump& jump) {
  const LossLevel level = LossLevel::before(context.trace, jump.step - 1);
  std::vector<double> since =
      losses_between(context.trace, jump.step + 1, context.trace.summary.step);
  if (context.is_of_loss()) {
    since.push_back(context.spike.value);
  }
  const std::vector<double> first(since.begin(),
                                  since.begin() + std::min(std::ssize(since), kStepsToShow));
  const double high = quantile(since, 0.5);
  const double at_jump = quantile(losses_between(context.trace, jump.step, jump.step), 0.5);
  return !since.empty() && std::min(high, quantile(first, 0.5)) > level.ceiling() &&
         at_jump < std::max(level.usual + 3 * level.noise, (level.usual + high) / 2);
}

// Whether this step's update does harm that it would not do at the earlier rate.
bool update_overshoots(SpikeContext& context, const RateJump& jump, Explanation& explanation) {
  const Updates all = context.updates_with([](const Update&) { return true; });
  if (all.empty()) {
    return false;
  }
  UpdateTrial trial(context, all);
  const Measured whole = trial.scaled(1);
  if (!whole.value || *whole.value <= context.loss()) {
    return false;
  }
  const Measured at_old_rate = trial.scaled(std::max(jump.before, 0.0) / jump.rate);
  if (!at_old_rate.value || *whole.value - *at_old_rate.value < context.level().noise) {
    return false;
  }
  explanation.notes.push_back(cat(context.on_replay("this step's update", whole), "; at the rate ",
                                  number(jump.before), " it would be ",
                                  roughly(*at_old_rate.value)));
  return true;
}

SpikeExplanation explain_jump(const SpikeContext& context, const RateJump& jump) {
  OriginExplanation at_origin = origin_in_rate(context.trace, jump);
  const Proof unproved = at_origin.origin.confirmed;
  return {.explanation = {{.headline = jump.rate < 0 ? "the learning rate turned negative"
                                                     : "the learning rate jumped",
                           .label = cat("the rate went from ", number(jump.before), " to ",
                                        number(jump.rate), " at step ", jump.step),
                           .advice = at_origin.advice,
                           .details = {{"learning_rate", jump.rate},
                                       {"learning_rate_before", jump.before},
                                       {"jump_step", static_cast<double>(jump.step)}}},
                          {.at_origin = std::move(at_origin)}},
          .op = context.update_op(),
          .confirmed = unproved};
}

std::optional<SpikeExplanation> blame_rate(SpikeContext& context, const RateJump& jump) {
  SpikeExplanation found = explain_jump(context, jump);
  const int64_t age = context.trace.summary.step - jump.step;
  if (context.spike.measure == "learning_rate") {
    const bool is_it = jump.rate < 0 && age <= kStepsToShow;
    return is_it ? std::optional(found) : std::nullopt;
  }
  const bool is_recent = age <= kStepsToShow || jump.rate < 0;
  const bool follows = age <= kStepsToNotice && loss_follows(context, jump);
  if (age == 0 || !(is_recent || follows)) {
    return std::nullopt;
  }
  if (const LineSearch& back = context.taken_back(); context.removes_rise(back.loss)) {
    found.explanation.notes.push_back(
        context.on_replay(last_updates(back.multiple) + " taken back", back.loss));
    found.confirmed = {true, ""};
    if (std::optional<OriginExplanation>& at_origin = found.explanation.at_origin) {
      at_origin->origin.confirmed = found.confirmed;
    }
    return found;
  }
  // Outlying rows make an update overshoot at any rate, so with them only a lasting rise counts.
  if (context.outliers() && (!follows || age <= 2)) {
    return std::nullopt;
  }
  const bool overshoots = update_overshoots(context, jump, found.explanation);
  return overshoots || follows ? std::optional(found) : std::nullopt;
}

}  // namespace

std::optional<SpikeExplanation> learning_rate_jump(SpikeContext& context) {
  for (const RateJump& jump : rate_jumps(context.trace)) {
    if (std::optional<SpikeExplanation> found = blame_rate(context, jump)) {
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace nanhunt::rules
