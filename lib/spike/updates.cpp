#include "spike/updates.h"

#include <algorithm>
#include <numeric>

namespace nanhunt {
namespace {

// Below this a float32 moment has lost digits.
constexpr double kLeastSquare = 1e-30;

// Samples of a state before and after the step.
struct StateSamples {
  std::vector<double> before;
  std::vector<double> after;

  StateSamples(SpikeStep& step, const Input* state) {
    if (state != nullptr) {
      before = sample_of(step.replay.read(state->view));
      after = *step.next_sample(*state);
    }
  }
};

// The decay rate of a moment, measured by raising one element and seeing how much of the rise is
// left after a replay. The smallest parameter stands for all.
double decay_of(SpikeStep& step, const std::vector<Moments>& all, const Input* Moments::*which) {
  const auto size_of = [&](const Moments& moments) {
    const bool counts =
        moments.second != nullptr && (which == &Moments::second || moments.divides_first);
    return counts ? step.trace.layout((moments.*which)->view).size() : INT64_MAX;
  };
  const auto smallest = std::ranges::min_element(all, {}, size_of);
  if (smallest == all.end() || size_of(*smallest) == INT64_MAX) {
    return 0;
  }
  const Input& state = *(*smallest.*which);
  const StateSamples own(step, &state);
  WhatIf edits;
  const Tensor raised = Editor(step.trace, edits)
                            .leaf(step.replay, state.view.value)
                            .with_layout(step.trace.layout(state.view));
  raised.set(0, 100 * std::max({std::fabs(own.before[0]), std::fabs(own.after[0]), 1e-6}));
  const double rise = raised.at(0) - own.before[0];
  const auto next = std::ranges::find(step.trace.outputs, &state, [&](const Output& output) {
    return step.trace.earlier_version(output);
  });
  const double left = Replay(step.replay, std::move(edits)).read(next->view).at(0) - own.after[0];
  // Adagrad gives 1, and so may a narrow type. Stay below that, since window_of() divides by 1 -
  // decay.
  return std::clamp(left / rise, 0.0, 1 - 1e-6);
}

struct Decays {
  double first = 0;
  double second = 0;
};

double quotient(double first, double second) {
  return second > kLeastSquare ? first / std::sqrt(second) : 0;
}

// How many steps' squares the second moment adds up; for Adagrad, all.
double window_of(double decay, int64_t steps) {
  const auto count = static_cast<double>(std::max<int64_t>(steps, 1));
  return (1 - std::pow(decay, count)) / (1 - decay);
}

double excess_of(const StateSamples& v, double decay, int64_t step) {
  std::vector<double> shares;
  for (size_t i = 0; i < v.before.size(); ++i) {
    if (v.after[i] > kLeastSquare) {
      shares.push_back(std::sqrt(std::max(1 - decay * v.before[i] / v.after[i], 0.0)));
    }
  }
  return std::sqrt(window_of(decay, step) * decay + 1) * root_mean_square(shares);
}

double last_size_of(const StateSamples& m, const StateSamples& v, const Decays& decays,
                    int64_t step) {
  std::vector<double> sizes;
  for (size_t i = 0; i < m.before.size(); ++i) {
    if (v.before[i] > kLeastSquare) {
      sizes.push_back(std::fabs(quotient(m.before[i], v.before[i])));
    }
  }
  // The quantile shows a few stale rows among many. For Gaussian noise it is 2.6 times the root
  // mean.
  const double size = std::max(root_mean_square(sizes), quantile(sizes, 0.99) / 2.6);
  const double bias = window_of(decays.second, step) * (1 - decays.second);
  return size * std::sqrt(bias * (1 + decays.first) / (1 - decays.first));
}

Update measure(SpikeStep& step, const Moments& moments, const Decays& decays) {
  Update update{moments};
  const StateSamples p(step, moments.parameter);
  const StateSamples m(step, moments.first);
  const StateSamples v(step, moments.second);
  std::vector<double> moves(p.before.size());
  std::ranges::transform(p.after, p.before, moves.begin(), std::minus<>());
  update.relative_size = root_mean_square(moves) /
                         std::max({root_mean_square(p.before), root_mean_square(p.after), 1e-30});
  update.excess = excess_of(v, decays.second, step.trace.summary.step);
  if (moments.divides_first) {
    update.last_size = last_size_of(m, v, decays, step.trace.summary.step);
  }
  double along = 0;
  double squares = 0;
  for (size_t i = 0; i < m.after.size(); ++i) {
    const double direction = moments.divides_first ? quotient(m.after[i], v.after[i]) : m.after[i];
    along += direction * moves[i];
    squares += direction * direction;
  }
  update.scale = squares > 0 ? along / squares : 0;
  return update;
}

// Adds amount(position, element) to each element of the parameter.
template <typename Amount>
void move_parameter(Replay& replay, const Input& parameter, WhatIf& edits, const Amount& amount) {
  const Floats before(replay.backend(), replay.read(parameter.view));
  const Layout layout = replay.trace().layout(parameter.view);
  const Tensor after = Tensor::zeros(DType::Float32, layout.shape);
  auto* elements = after.data<float>();
  for (int64_t i = 0; i < before.size(); ++i) {
    elements[i] = static_cast<float>(before[i] + amount(i, before[i]));
  }
  const Tensor& leaf = Editor(replay.trace(), edits).leaf(replay, parameter.view.value);
  replay.backend().copy(replay.backend().convert(after, leaf.dtype), leaf.with_layout(layout));
}

WhatIf without_last_update(Replay& replay, const Updates& updates, double multiple) {
  WhatIf edits;
  for (const Update* update : updates) {
    const Floats m(replay.backend(), replay.read(update->first->view));
    const Floats v =
        update->divides_first ? Floats(replay.backend(), replay.read(update->second->view)) : m;
    move_parameter(replay, *update->parameter, edits, [&](int64_t i, double) {
      return -multiple * update->scale * (update->divides_first ? quotient(m[i], v[i]) : m[i]);
    });
  }
  return edits;
}

// Starts at 1, and goes on by factors of 2 in the direction in which the loss falls.
LineSearch search_line(SpikeStep& step, const std::function<Measured(double)>& loss_at,
                       double least, double most) {
  LineSearch best{loss_at(1), 1};
  for (const double factor : {2.0, 0.5}) {
    while (best.loss.value && *best.loss.value > step.level().ceiling()) {
      const double multiple = best.multiple * factor;
      const Measured loss = multiple < least || multiple > most ? Measured{} : loss_at(multiple);
      if (!loss.value || *loss.value >= *best.loss.value) {
        break;
      }
      best = {loss, multiple};
    }
    if (best.multiple != 1) {
      break;
    }
  }
  return best;
}

}  // namespace

std::vector<Update> measure_updates(SpikeStep& step) {
  const std::vector<Moments> all = find_moments(step);
  const Decays decays{decay_of(step, all, &Moments::first), decay_of(step, all, &Moments::second)};
  std::vector<Update> updates;
  updates.reserve(all.size());
  for (const Moments& moments : all) {
    updates.push_back(measure(step, moments, decays));
  }
  return updates;
}

LineSearch take_back(SpikeStep& step, const Updates& updates) {
  const auto loss_at = [&](double multiple) {
    return step.loss_with(without_last_update(step.replay, updates, multiple));
  };
  return search_line(step, loss_at, 0.5, 8);
}

UpdateTrial::UpdateTrial(SpikeStep& step, Updates updates)
    : step_(step), updates_(std::move(updates)) {
  std::vector<const Input*> parameters(updates_.size());
  std::ranges::transform(updates_, parameters.begin(), &Update::parameter);
  next_ = step.next_versions(parameters);
}

Measured UpdateTrial::loss_after(const std::function<double(const Update&)>& share) {
  WhatIf edits;
  for (const Update* update : updates_) {
    const Floats next(step_.replay.backend(), next_.at(update->parameter));
    move_parameter(
        step_.replay, *update->parameter, edits,
        [&, own = share(*update)](int64_t i, double now) { return own * (next[i] - now); });
  }
  return step_.loss_with(std::move(edits));
}

Measured UpdateTrial::scaled(double share) {
  return loss_after([&](const Update&) { return share; });
}

Measured UpdateTrial::clipped() {
  return loss_after([](const Update& update) { return 1 / std::max(update.excess, 1.0); });
}

LineSearch UpdateTrial::best_share() {
  return search_line(
      step_, [&](double share) { return scaled(share); }, 0.125, 1);
}

}  // namespace nanhunt
