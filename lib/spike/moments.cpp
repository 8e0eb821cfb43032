// Goes back from a parameter's next version, and notes on which side of a fraction each state
// stands, and whether under a root. In p - rate * m / (sqrt(v) + epsilon), m is plain and v is an
// inverted root, whatever the ops are and however many parameters each of them updates.
#include "spike/moments.h"

#include <algorithm>
#include <set>

#include "replay/body_values.h"

namespace nanhunt {
namespace {

// The bits of a placement, which says how a value enters the update.
constexpr int kPlain = 0;
constexpr int kInverted = 1;
constexpr int kRooted = 2;

using Placements = std::map<int, std::set<int>>;  // By value or by slot.

int placement_of_arg(BodyValues& values, int slot, size_t arg, int placement) {
  using enum Primitive;
  const Node& node = values.body().node(slot);
  double power = node.primitive == Sqrt ? 0.5 : node.primitive == Rsqrt ? -0.5 : 1;
  if (node.primitive == Div && arg == 1) {
    power = -1;
  } else if (node.primitive == Pow && arg == 0 &&
             element_count(values.body().type(slot).shape) > 0) {
    power = values.arg(slot, 1).at(0);
  }
  return (placement ^ (power < 0 ? kInverted : 0)) | (std::fabs(power) < 1 ? kRooted : 0);
}

class MomentSearch {
 public:
  explicit MomentSearch(SpikeStep& step) : step_(step), trace_(step.trace) {
    for (const Output& output : trace_.outputs) {
      if (output.role == OutputRole::Gradient) {
        gradients_.insert(output.view.value);
      } else if (const Input* state = trace_.earlier_version(output);
                 state != nullptr && step.next_sample(*state) != nullptr && size_of(*state) > 0 &&
                 trace_.extent(state->view.value).is_whole()) {
        next_[state] = output.view;
      }
    }
  }

  std::vector<Moments> run() {
    std::vector<Moments> all;
    for (const auto& [state, next] : next_) {
      if (state->role == InputRole::Parameter && !trace_.is_leaf(next.value)) {
        all.push_back(moments_of(*state));
      }
    }
    return all;
  }

 private:
  int64_t size_of(const Input& input) const { return trace_.layout(input.view).size(); }

  // `skips_numbers` leaves scalars out, since a global norm would link each parameter to the states
  // of all others.
  void pass_through(int value, const std::set<int>& placements, bool skips_numbers,
                    Placements& pending) {
    const int op = trace_.producer(value);
    const Body& body = *trace_.body(op);
    BodyValues values(step_.replay, op);
    Placements slots = {{body.outputs()[trace_.result_index(value)], placements}};
    for (auto entry = slots.rbegin(); entry != slots.rend(); ++entry) {
      const auto& [slot, own] = *entry;
      const TensorType& type = body.type(slot);
      if (!is_float(type.dtype) || (skips_numbers && element_count(type.shape) == 1)) {
        continue;
      }
      if (body.is_input(slot)) {
        pending[trace_.operands(op)[slot].value].insert(own.begin(), own.end());
        continue;
      }
      for (size_t arg = 0; arg < body.node(slot).args.size(); ++arg) {
        for (const int placement : own) {
          slots[body.node(slot).args[arg]].insert(placement_of_arg(values, slot, arg, placement));
        }
      }
    }
  }

  // What the next version of a state is made from.
  struct Sources {
    Placements leaves;
    bool has_gradient = false;
  };

  Sources sources_of(const Input& state) {
    Sources found{{{next_.at(&state).value, {kPlain}}}};
    Placements& pending = found.leaves;
    while (!pending.empty() && !trace_.is_leaf(pending.rbegin()->first)) {
      const auto entry = pending.extract(std::prev(pending.end()));
      const int op = trace_.producer(entry.key());
      if (trace_.site(op).phase == Phase::Backward || gradients_.contains(entry.key())) {
        found.has_gradient = true;
      } else if (trace_.body(op) != nullptr) {
        pass_through(entry.key(), entry.mapped(), size_of(state) > 1, pending);
      }
    }
    return found;
  }

  std::vector<double> sample(const Input& input) {
    return sample_of(step_.replay.read(input.view));
  }

  // Whether the state is a copy of the weights. Master weights enter the update as a first moment
  // does.
  bool is_copy(const Input& state, const Input& parameter) {
    const std::vector<double> weights = sample(parameter);
    std::vector<double> differences = sample(state);
    std::ranges::transform(differences, weights, differences.begin(), std::minus<>());
    return root_mean_square(differences) < 0.2 * root_mean_square(weights);
  }

  // The rate, the step counter and the powers of a decay look like moments of a scalar parameter,
  // but do not depend on its gradient.
  bool is_setting(const Input& state) {
    return size_of(state) == 1 && !sources_of(state).has_gradient;
  }

  Moments moments_of(const Input& parameter) {
    Moments found{&parameter, trace_.producer(next_.at(&parameter).value)};
    const Placements leaves = sources_of(parameter).leaves;
    for (const auto& [state, next] : next_) {
      const auto entry = leaves.find(state->view.value);
      if (entry == leaves.end() || state->role == InputRole::Parameter || is_setting(*state)) {
        continue;
      }
      const bool is_plain = entry->second.contains(kPlain);
      const bool is_divisor = entry->second.contains(kInverted | kRooted);
      if (found.second == nullptr && is_divisor && !is_plain && quantile(sample(*state), 0) >= 0) {
        found.second = state;
      } else if (found.first == nullptr && is_plain && !is_divisor &&
                 size_of(*state) == size_of(parameter) && !is_copy(*state, parameter)) {
        found.first = state;
      }
    }
    if (found.first != nullptr && found.second != nullptr) {
      found.divides_first = size_of(*found.second) == size_of(parameter) &&
                            !sources_of(*found.first).leaves.contains(found.second->view.value);
    }
    return found;
  }

  SpikeStep& step_;
  const Trace& trace_;
  std::set<int> gradients_;
  std::map<const Input*, View> next_;
};

}  // namespace

std::vector<Moments> find_moments(SpikeStep& step) {
  return MomentSearch(step).run();
}

}  // namespace nanhunt
