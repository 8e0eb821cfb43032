#include "spike/spike_step.h"

#include <algorithm>

#include "blame/retention.h"
#include "blame/structure.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr int64_t kLevelSteps = 32;

// Whether the replay gives the spike's value. The tolerance is wide, since narrow types and a
// saturated softmax magnify differences in rounding.
bool repeats(const Spike& spike, double replayed) {
  return std::fabs(replayed - spike.value) <=
         std::max(0.2 * (spike.value - spike.usual), 0.01 * std::fabs(spike.value));
}

// Clamps the step numbers, so that arithmetic on those of a damaged trace cannot overflow.
Trace with_bounded_steps(Trace trace) {
  const auto bound = [](int64_t& step) { step = std::clamp<int64_t>(step, 0, INT64_MAX / 4); };
  bound(trace.summary.step);
  if (trace.summary.spike) {
    bound(trace.summary.spike->since);
  }
  for (EarlierStep& earlier : trace.history) {
    bound(earlier.step);
  }
  return trace;
}

// Points each gradient output back to the backward pass's own result. Clipping, unscaling and
// averaging all take the gradient as their first operand of its shape.
Trace with_raw_gradients(Trace trace) {
  for (Output& output : trace.outputs) {
    for (View view = output.view;
         output.role == OutputRole::Gradient && !trace.is_leaf(view.value);) {
      const int op = trace.producer(view.value);
      if (trace.site(op).phase == Phase::Backward) {
        output.view = view;
        break;
      }
      // A foreach op has the operands of its results in their order.
      const int index = trace.result_index(view.value);
      const auto operands =
          trace.operands(op).subspan(std::min(index, trace.ops[op].operand_count));
      const auto source = std::ranges::find(operands, trace.type(view).shape,
                                            [&](const View& own) { return trace.type(own).shape; });
      if (source == operands.end()) {
        break;
      }
      view = *source;
    }
  }
  return trace;
}

}  // namespace

std::string parameter_of(const Output& gradient) {
  constexpr std::string_view kPrefix = "grad.";
  return gradient.name.substr(gradient.name.starts_with(kPrefix) ? kPrefix.size() : 0);
}

std::vector<double> losses_between(const Trace& trace, int64_t first, int64_t last) {
  std::vector<double> losses;
  for (const EarlierStep& step : trace.history) {
    if (step.step >= first && step.step <= last && step.loss && std::isfinite(*step.loss)) {
      losses.push_back(*step.loss);
    }
  }
  return losses;
}

std::vector<std::pair<int64_t, double>> earlier_norms(const Trace& trace, NormsByName norms,
                                                      const std::string& parameter) {
  std::vector<std::pair<int64_t, double>> found;
  for (const EarlierStep& step : trace.history) {
    if (const auto norm = (step.*norms).find(parameter);
        norm != (step.*norms).end() && std::isfinite(norm->second)) {
      found.emplace_back(step.step, norm->second);
    }
  }
  return found;
}

LossLevel LossLevel::before(const Trace& trace, int64_t last) {
  const std::vector<double> losses = losses_between(trace, last - kLevelSteps, last);
  const double usual = quantile(losses, 0.5);
  return {usual, std::max(quantile(losses, 0.9) - usual, 0.1 * std::fabs(usual))};
}

SpikeStep::SpikeStep(const Trace& of, Backend& backend, ReplayOptions options)
    : trace(with_raw_gradients(with_bounded_steps(of))),
      spike(trace.summary.spike.value()),
      replay(trace, backend, with_listener(std::move(options))),
      level_(LossLevel::before(of, spike.since)) {
  if (is_of_loss()) {
    level_.usual = spike.usual;
  }
  if (!replay.has_work_limit()) {
    listener_ = [this](const Output& output, const Tensor& tensor) { note_output(output, tensor); };
    replay.run();
    listener_ = nullptr;
  }
  why_unusable_ = check_replay();
}

// What-ifs inherit the options, so the callback is fixed and each run sets `listener_` instead.
ReplayOptions SpikeStep::with_listener(ReplayOptions options) {
  options.retention = keep_for_blame;
  options.on_output = [this](const Output& output, const Tensor& tensor) {
    if (listener_ && is_float(tensor.dtype)) {
      listener_(output, tensor);
    }
  };
  return options;
}

double SpikeStep::unscaled_norm(const Tensor& gradient) {
  const double scale = trace.history.empty() ? 1 : trace.history.back().loss_scale.value_or(1);
  return Floats(replay.backend(), gradient).norm() / scale;
}

void SpikeStep::note_output(const Output& output, const Tensor& tensor) {
  if (output.role == OutputRole::Gradient) {
    gradient_norms_[parameter_of(output)] = unscaled_norm(tensor);
  } else if (const Input* state = trace.earlier_version(output)) {
    if (trace.type(state->view).shape == tensor.shape()) {
      next_samples_[state] = sample_of(tensor);
    }
  } else if (tensor.size() == 1 && output.role != OutputRole::State) {
    numbers_.emplace_back(&output, tensor.at(0));
  }
}

// A step with several losses, as of a GAN or of replicas, was measured by their sum, by their
// mean, or by one of them.
bool SpikeStep::choose_loss() {
  for (const auto& [output, value] : numbers_) {
    if (output->role == OutputRole::Loss) {
      losses_.push_back(output->view);
      loss_ += value;
    }
  }
  const auto count = static_cast<double>(losses_.size());
  if (is_of_loss() && !repeats(spike, loss_) && repeats(spike, loss_ / count)) {
    weight_ = 1 / count;
    loss_ /= count;
  }
  for (const auto& [output, value] : numbers_) {
    if (is_of_loss() && (losses_.empty() || !repeats(spike, loss_)) && repeats(spike, value)) {
      losses_ = {output->view};
      loss_ = value;
    }
  }
  // The number that was differentiated may have a loss scale, which the run's measure has not.
  const bool is_off = is_of_loss() && losses_.size() == 1 && !repeats(spike, loss_);
  if (const std::optional<View> inner = is_off ? unscaled(losses_.front()) : std::nullopt;
      inner && repeats(spike, replay.read(*inner).at(0))) {
    losses_ = {*inner};
    loss_ = replay.read(*inner).at(0);
  }
  return !losses_.empty();
}

std::optional<View> SpikeStep::unscaled(const View& number) const {
  const int op = trace.producer(number.value);
  if (op == kNone ||
      !(has_node(trace.body(op), Primitive::Mul) || has_node(trace.body(op), Primitive::Div))) {
    return std::nullopt;
  }
  const std::vector<bool> learned = computed_from(trace, InputRole::Parameter);
  const auto is_learned = [&](const View& operand) { return learned[operand.value]; };
  const auto inner = std::ranges::find_if(trace.operands(op), is_learned);
  const bool is_alone = std::ranges::count_if(trace.operands(op), is_learned) == 1;
  return is_alone && trace.layout(*inner).size() == 1 ? std::optional(*inner) : std::nullopt;
}

int SpikeStep::loss_op() {
  View loss =
      std::ranges::max(losses_, {}, [&](const View& own) { return replay.read(own).at(0); });
  while (const std::optional<View> inner = unscaled(loss)) {
    loss = *inner;
  }
  return trace.producer(loss.value);
}

std::string SpikeStep::check_replay() {
  if (!replay.has_run()) {
    return "--no-replay leaves out the values that a cause needs";
  }
  if (const std::optional<Stop>& stop = replay.stop()) {
    return cat("the replay stops at ", op_and_location(trace, stop->op), ": ", stop->message);
  }
  if (!choose_loss()) {
    return trace.is_partial() ? "the loss needs tensors that the trace omits (max_trace_bytes)"
                              : "the trace has no single number for the loss";
  }
  if (is_of_loss() && !repeats(spike, loss_)) {
    return cat("the step in the trace has the loss ", number(loss_), ", not the run's ",
               number(spike.value), ", so the recording did not repeat it");
  }
  const double norm = gradient_norm();
  // The run may have seen them clipped, or averaged over the ranks.
  if (is_of_gradient() && norm < spike.value && !repeats(spike, norm)) {
    return cat("the gradients that can be replayed have the norm ", number(norm),
               ", not the run's ", number(spike.value));
  }
  if (is_of_loss() && rise() <= 0) {
    return "the loss of this trace is at its usual level";
  }
  return "";
}

std::string SpikeStep::why_invalid(Replay& changed, int last_op) {
  const auto decides_otherwise = [&](const View& read) {
    return !is_inexact(trace.type(read).dtype) && changed.is_changed(read.value) &&
           changed.read(read).values() != replay.read(read).values();
  };
  for (int op = 0; op <= last_op; ++op) {
    if (trace.body(op) != nullptr || !changed.reads_changed(op)) {
      continue;
    }
    if (!trace.results(op).empty()) {
      return cat("the opaque op ", op_and_location(trace, op), " cannot follow the change");
    }
    if (std::ranges::any_of(trace.operands(op), decides_otherwise)) {
      return cat("the program might branch differently at ", op_and_location(trace, op));
    }
  }
  return "";
}

Measured SpikeStep::loss_with(WhatIf edits) {
  Replay changed(replay, std::move(edits));
  try {
    const int last_op = trace.producer(std::ranges::max(losses_, {}, &View::value).value);
    if (std::string reason = why_invalid(changed, last_op); !reason.empty()) {
      return {std::nullopt, reason};
    }
    double loss = 0;
    for (const View& view : losses_) {
      loss += weight_ * changed.read(view).at(0);
    }
    return {std::isnan(loss) ? HUGE_VAL : loss, ""};
  } catch (const Unavailable& unavailable) {
    return {std::nullopt, cat("the changed step cannot be replayed: ", unavailable.what())};
  }
}

Measured SpikeStep::gradient_norm_with(WhatIf edits) {
  int last_op = kNone;
  for (const Output& output : trace.outputs) {
    if (output.role == OutputRole::Gradient) {
      last_op = std::max(last_op, trace.producer(output.view.value));
    }
  }
  Replay changed(replay, std::move(edits));
  std::map<std::string, double> norms = gradient_norms_;
  listener_ = [&](const Output& output, const Tensor& tensor) {
    if (output.role == OutputRole::Gradient) {
      norms[parameter_of(output)] = unscaled_norm(tensor);
    }
  };
  std::string reason;
  try {
    changed.run();
    reason = changed.stop() ? changed.stop()->message : why_invalid(changed, last_op);
  } catch (const Unavailable& unavailable) {
    reason = unavailable.what();
  }
  listener_ = nullptr;
  if (!reason.empty()) {
    return {std::nullopt, reason};
  }
  return {total_norm(norms) / gradient_norm() * spike.value, ""};
}

double SpikeStep::gradient_norm() const {
  return total_norm(gradient_norms_);
}

double SpikeStep::norm_of(const Input& parameter) {
  if (const Excerpt* excerpt = trace.excerpt_of(parameter.view.value)) {
    return excerpt->norm.value_or(NAN);
  }
  return Floats(replay.backend(), replay.read(parameter.view)).norm();
}

const std::vector<double>* SpikeStep::next_sample(const Input& state) const {
  const auto found = next_samples_.find(&state);
  return found == next_samples_.end() ? nullptr : &found->second;
}

std::map<const Input*, Tensor> SpikeStep::next_versions(const std::vector<const Input*>& states) {
  std::map<const Input*, Tensor> versions;
  ReplayOptions options;
  options.on_output = [&](const Output& output, const Tensor& tensor) {
    const Input* state = trace.earlier_version(output);
    if (std::ranges::count(states, state) > 0) {
      replay.backend().copy(tensor, versions[state] = Tensor::zeros(tensor.dtype, tensor.shape()));
    }
  };
  Replay(trace, replay.backend(), options).run();
  return versions;
}

}  // namespace nanhunt
