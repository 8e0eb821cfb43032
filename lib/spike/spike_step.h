// The step of a spike, replayed, and what it gives with edits.
#pragma once

#include "replay/edits.h"
#include "spike/statistics.h"

namespace nanhunt {

// The loss or gradient norm of a what-if, or else the reason why it cannot be trusted.
struct Measured {
  std::optional<double> value;
  std::string reason;
};

// The losses of the earlier steps from `first` to `last`.
std::vector<double> losses_between(const Trace& trace, int64_t first, int64_t last);

using NormsByName = std::map<std::string, double> EarlierStep::*;
// The steps of the history that have such a norm of the parameter, with that norm.
std::vector<std::pair<int64_t, double>> earlier_norms(const Trace& trace, NormsByName norms,
                                                      const std::string& parameter);

// Where the loss of a healthy step lies.
struct LossLevel {
  double usual = 0;
  double noise = 0;  // Nine of ten steps stayed within this of `usual`.

  // From the steps up to `last`.
  static LossLevel before(const Trace& trace, int64_t last);
  double ceiling() const { return usual + noise; }
};

class SpikeStep {
 public:
  // The trace must have a spike. Replays it, unless the options limit the work.
  SpikeStep(const Trace& of, Backend& backend, ReplayOptions options);
  SpikeStep(const SpikeStep&) = delete;
  SpikeStep& operator=(const SpikeStep&) = delete;

  // Its gradients are those of the backward pass, before any clipping.
  const Trace trace;
  const Spike& spike;
  Replay replay;

  // Why the replay cannot explain the spike; empty if it can. losses() and the functions below it
  // need it to be empty.
  const std::string& why_unusable() const { return why_unusable_; }
  bool is_of_loss() const { return spike.measure == "loss"; }
  bool is_of_gradient() const { return spike.measure == "gradient_norm"; }
  const LossLevel& level() const { return level_; }

  // The loss is the sum of these outputs, times the weight.
  const std::vector<View>& losses() const { return losses_; }
  double weight_of_losses() const { return weight_; }
  double loss() const { return loss_; }
  double rise() const { return loss_ - level_.usual; }
  bool loss_has_risen() const { return is_of_loss() || rise() > 2 * level_.noise; }
  // Whether a what-if took away most of the rise.
  bool removes_rise(const Measured& loss) const {
    return loss_has_risen() && loss.value && *loss.value <= level_.usual + rise() / 2;
  }

  // This replays only the forward pass.
  Measured loss_with(WhatIf edits);
  // In the units of the spike's value.
  Measured gradient_norm_with(WhatIf edits);

  // The op that sums up the largest of the losses, before any scaling.
  int loss_op();
  double norm_of(const Input& parameter);
  // By the name of the parameter, without any loss scale.
  const std::map<std::string, double>& gradient_norms() const { return gradient_norms_; }
  double gradient_norm() const;
  // sample_of() the state's next version; null if the replay gave none.
  const std::vector<double>* next_sample(const Input& state) const;
  // The whole next versions are too large to keep, so this takes a replay.
  std::map<const Input*, Tensor> next_versions(const std::vector<const Input*>& states);

 private:
  ReplayOptions with_listener(ReplayOptions options);
  void note_output(const Output& output, const Tensor& tensor);
  double unscaled_norm(const Tensor& gradient);
  std::string check_replay();
  bool choose_loss();
  // If the number is a learned scalar times or over a constant, such as a loss scale: that scalar.
  std::optional<View> unscaled(const View& number) const;
  std::string why_invalid(Replay& changed, int last_op);

  std::function<void(const Output&, const Tensor&)> listener_;
  LossLevel level_;
  std::string why_unusable_;
  std::vector<View> losses_;
  double weight_ = 1;
  double loss_ = 0;
  std::vector<std::pair<const Output*, double>> numbers_;  // The outputs that may be the loss.
  std::map<std::string, double> gradient_norms_;
  std::map<const Input*, std::vector<double>> next_samples_;
};

// The parameter of which the output is the gradient.
std::string parameter_of(const Output& gradient);

}  // namespace nanhunt
