// A large step does not hold an activation for the backward pass if element ops give it back from
// values that are held anyway. Fresh memory costs more than those ops do.
//
// Of GELU's x, 0.5x, tanh(...), 1 + tanh(...) and their product, only x stays.
#include <algorithm>

#include "replay/replay.h"

namespace nanhunt {
namespace {

// The longest chain of ops that is run again for one value.
constexpr int kLongestChain = 10;

}  // namespace

Replay::LateUses Replay::plan_recomputing(const std::vector<int>& ops) {
  if (!is_large_step_ || device_ != nullptr || options_.on_op) {
    return {};
  }
  const auto is_backward = [&](int op) { return trace_.site(op).phase == Phase::Backward; };
  std::vector<bool> is_saved(held_.size());
  std::vector<int> last_early_use(held_.size(), kNone);
  for (const int op : ops) {
    for_each_read(op, [&](int value) {
      is_saved[value] = is_saved[value] || is_backward(op);
      last_early_use[value] = is_saved[value] ? last_early_use[value] : op;
    });
  }

  // For the values that can be computed again, how many ops in a row that takes.
  std::unordered_map<int, int> chains;
  for (const int op : ops) {
    if (trace_.site(op).phase > Phase::Forward || !is_large_pass(op)) {
      continue;
    }
    int chain = 1;
    for_each_read(op, [&](int value) {
      if (const auto earlier = chains.find(value); earlier != chains.end()) {
        chain = std::max(chain, earlier->second + 1);
      } else if (!is_saved[value] && !trace_.is_leaf(value) &&
                 trace_.values[value].size >= kLargeElements) {
        chain = kLongestChain + 1;
      }
    });
    if (chain <= kLongestChain) {
      chains[trace_.results(op).front().view.value] = chain;
    }
  }

  LateUses late_uses;
  std::unordered_map<int, int> needed_until;
  for (size_t place = ops.size(); place-- > 0;) {
    const int op = ops[place];
    const int value = trace_.results(op).empty() ? kNone : trace_.results(op).front().view.value;
    if (!chains.contains(value) || !(is_saved[value] || needed_until.contains(value))) {
      continue;
    }
    const int until = std::max(needed_until[value], last_use_[value]);
    late_uses[value] = last_use_[value];
    last_use_[value] = last_early_use[value];
    for_each_read(op, [&](int source) {
      int& last = chains.contains(source) ? needed_until[source] : last_use_[source];
      last = std::max(last, until);
    });
  }
  return late_uses;
}

void Replay::recompute_operands(int op, const LateUses& late_uses) {
  std::vector<int> ops;
  for_each_read(op, [&](int value) {
    if (!is_available(value) && std::ranges::count(ops, trace_.producer(value)) == 0) {
      ops.push_back(trace_.producer(value));
    }
  });
  if (ops.empty()) {
    return;
  }
  ops = with_missing_ancestors(ops);
  for (const int earlier : ops) {
    const int value = trace_.results(earlier).front().view.value;
    const auto late = late_uses.find(value);
    last_use_[value] = late != late_uses.end() && late->second >= op ? late->second : kNone;
    for_each_read(earlier, [&](int read) { last_use_[read] = std::max(last_use_[read], earlier); });
  }
  for (std::span<const int> rest = ops; !rest.empty();) {
    const std::span<const int> fused = fusable_start(rest);
    const size_t count = (fused.empty() ? run_batch(rest) : run_fused(fused)).size();
    for (const int done : rest.first(count)) {
      release_dead(done, kNone);
    }
    rest = rest.subspan(count);
  }
}

}  // namespace nanhunt
