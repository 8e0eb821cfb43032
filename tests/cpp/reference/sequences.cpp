#include <algorithm>

#include "kernels/attributes.h"
#include "kernels/special_functions.h"
#include "reference/evaluation.h"
#include "tensor/counts.h"

namespace nanhunt::reference {
namespace {

constexpr double kImpossible = -HUGE_VAL;

using Table = std::vector<std::vector<double>>;

// For each frame and state, the log probability of all the ways to get there, without the frame's
// own score. `scores` is by frame and class. One more frame follows the last.
Table arrivals(const Table& scores, const std::vector<int64_t>& states) {
  Table table(scores.size() + 1, std::vector(states.size(), kImpossible));
  std::fill_n(table[0].begin(), std::min<size_t>(2, states.size()), 0);
  for (size_t frame = 0; frame < scores.size(); ++frame) {
    for (size_t from = 0; from < states.size(); ++from) {
      const double leaving = table[frame][from] + scores[frame][states[from]];
      for (size_t to = from; to < std::min(from + 3, states.size()); ++to) {
        if (to < from + 2 || states[to] != states[from]) {
          table[frame + 1][to] = log_add_exp(table[frame + 1][to], leaving);
        }
      }
    }
  }
  return table;
}

void ctc(const Evaluation& eval, int64_t number) {
  const int64_t time = eval.args[0].shape()[1];
  const int64_t classes = eval.args[0].shape()[2];
  const auto [frames, states] = ctc_sequence(eval.node, eval.args, number);
  Table scores(frames, std::vector<double>(classes));
  for (int64_t i = 0; i < frames * classes; ++i) {
    scores[i / classes][i % classes] = eval.read<double>(eval.args[0], number * time * classes + i);
  }
  const Table before = arrivals(scores, states);
  const bool nothing_to_fit_into = frames == 0 && states.size() > 1;
  const double loss = nothing_to_fit_into ? HUGE_VAL : -before.back().back();
  if (eval.node.primitive == Primitive::CtcLoss) {
    eval.write(number, loss);
    return;
  }
  const Table after = arrivals({scores.rbegin(), scores.rend()}, {states.rbegin(), states.rend()});
  for (int64_t i = 0; i < frames * classes; ++i) {
    const int64_t frame = i / classes;
    double chance = 0;
    for (size_t state = 0; state < states.size(); ++state) {
      if (states[state] == i % classes) {
        chance += std::exp(before[frame][state] + scores[frame][states[state]] +
                           after[frames - 1 - frame][states.size() - 1 - state] + loss);
      }
    }
    eval.write(number * time * classes + i, std::isfinite(loss) ? -chance : NAN);
  }
}

void fft(const Evaluation& eval) {
  using Complex = std::complex<double>;
  const int64_t length = eval.result.shape().back();
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    const int64_t frequency = i % length;
    Complex sum = 0;
    bool finite = true;
    for (int64_t k = 0; k < length; ++k) {
      const auto x = eval.read<Complex>(eval.args[0], i - frequency + k);
      const double turns = static_cast<double>(frequency * k % length) / length;
      sum += x * std::polar(1.0, (eval.node.inverse ? 2 : -2) * kPi * turns);
      finite = finite && classify(x) == kFinite;
    }
    eval.write(i, finite ? sum : Complex(NAN, NAN));
  }
}

}  // namespace

void run_sequence(const Evaluation& eval) {
  if (eval.node.primitive == Primitive::Fft) {
    fft(eval);
    return;
  }
  for (int64_t number = 0; number < eval.args[0].shape()[0]; ++number) {
    ctc(eval, number);
  }
}

}  // namespace nanhunt::reference
