// Connectionist temporal classification, by the forward-backward algorithm on float64 logarithms.
#include "cpu/kernel_call.h"
#include "kernels/attributes.h"
#include "kernels/special_functions.h"

namespace nanhunt::cpu {
namespace {

constexpr double kImpossible = -HUGE_VAL;

class Alignments {
 public:
  // `scores` holds a row of `classes` log probabilities for each frame.
  Alignments(CtcSequence sequence, const double* scores, int64_t classes)
      : frames_(sequence.frames),
        states_(std::move(sequence.states)),
        count_(std::ssize(states_)),
        scores_(scores),
        classes_(classes),
        forward_((frames_ + 1) * count_, kImpossible) {
    forward(-1)[0] = 0;
    for (int64_t frame = 0; frame < frames_; ++frame) {
      const double* before = forward(frame - 1);
      for (int64_t state = 0; state < count_; ++state) {
        double total = state > 0 ? log_add_exp(before[state], before[state - 1]) : before[state];
        total = can_skip_to(state) ? log_add_exp(total, before[state - 2]) : total;
        forward(frame)[state] = total + score(frame, state);
      }
    }
  }

  double loss() {
    const double* last = forward(frames_ - 1) + count_ - 1;
    return count_ > 1 ? -log_add_exp(last[0], last[-1]) : -last[0];
  }

  // `gradient` must be zero at first.
  void write_gradient(double* gradient) {
    const double total_loss = loss();
    if (!std::isfinite(total_loss)) {
      std::fill_n(gradient, frames_ * classes_, NAN);
      return;
    }
    // The backward variables: the log probability of all paths from each state to the end,
    // including the frame's own score.
    std::vector<double> onward(count_, kImpossible);
    onward.back() = 0;
    for (int64_t frame = frames_; frame-- > 0;) {
      for (int64_t state = 0; state < count_; ++state) {
        double rest = onward[state];
        rest = state + 1 < count_ ? log_add_exp(rest, onward[state + 1]) : rest;
        rest = can_skip_to(state + 2) ? log_add_exp(rest, onward[state + 2]) : rest;
        gradient[frame * classes_ + states_[state]] -=
            std::exp(forward(frame)[state] + rest + total_loss);
        onward[state] = rest + score(frame, state);
      }
    }
  }

 private:
  // The forward variables: the log probability of all paths into each state, including the frame's
  // own score.
  double* forward(int64_t frame) { return &forward_[(frame + 1) * count_]; }
  double score(int64_t frame, int64_t state) const {
    return scores_[frame * classes_ + states_[state]];
  }
  // The blank between two labels is optional unless they are equal.
  bool can_skip_to(int64_t state) const {
    return state >= 2 && state < count_ && states_[state] != states_[state - 2];
  }

  int64_t frames_;
  std::vector<int64_t> states_;
  int64_t count_;
  const double* scores_;
  int64_t classes_;
  std::vector<double> forward_;
};

void run_ctc(const Node& node, ThreadPool& threads, std::span<const Tensor> args,
             const Tensor& result) {
  const Shape& shape = args[0].shape();
  const int64_t size = shape[1] * shape[2];
  threads.run(shape[0], [&](int64_t number) {
    Alignments alignments(ctc_sequence(node, args, number), args[0].data<double>() + number * size,
                          shape[2]);
    if (node.primitive == Primitive::CtcLoss) {
      result.data<double>()[number] = alignments.loss();
    } else {
      std::fill_n(result.data<double>() + number * size, size, 0);
      alignments.write_gradient(result.data<double>() + number * size);
    }
  });
}

}  // namespace

TensorRef plan_ctc(const KernelCall& call) {
  std::vector<TensorRef> args = call.args;
  args[0] = packed(call.plan, args[0], DType::Float64);
  TensorRef result = call.packed_result(DType::Float64);
  call.plan.add_kernel(args, result, std::bind_front(run_ctc, call.node));
  return result;
}

}  // namespace nanhunt::cpu
