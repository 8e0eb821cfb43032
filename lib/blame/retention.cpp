#include "blame/retention.h"

#include <algorithm>
#include <unordered_map>

#include "replay/replay.h"

namespace nanhunt {
namespace {

bool is_large_bad_gradient(const Replay& replay, int value) {
  const Trace& trace = replay.trace();
  const std::optional<Counts>& counts = replay.counts(value);
  return !trace.is_leaf(value) && trace.values[value].size >= kLargeElements && counts &&
         counts->bad() > 0 && trace.site(trace.producer(value)).phase == Phase::Backward;
}

// Every layer of attention adds a mask of -Inf to large scores, and blame seldom needs those.
bool only_adds_mask(const Replay& replay, int op) {
  const Trace& trace = replay.trace();
  if (trace.results(op).size() != 1 || !is_one_pass(replay.body(op))) {
    return false;
  }
  const int result = trace.results(op).front().view.value;
  const Counts own = replay.counts(result).value_or(Counts{});
  return own.neginf > 0 && own.bad() == own.neginf &&
         std::ranges::any_of(trace.operands(op), [&](const View& mask) {
           return trace.values[mask.value].size < trace.values[result].size &&
                  replay.counts(mask.value).value_or(Counts{}).neginf > 0;
         });
}

class BlameRetention : public Retention {
 public:
  explicit BlameRetention(const Trace& trace) : trace_(trace), last_needed_op_(trace.op_count()) {
    for (const Output& output : trace.outputs) {
      if (output.role == OutputRole::Gradient) {
        last_gradient_op_ = std::max(last_gradient_op_, trace.producer(output.view.value));
      }
    }
  }

  // Blame starts at a bad loss or at bad gradients, so it needs nothing that comes after them.
  void note_output(const Output& output, const Counts& counts) override {
    if (counts.bad() > 0 && !output.excused && output.role <= OutputRole::Gradient) {
      const int last_op =
          output.role == OutputRole::Loss ? trace_.producer(output.view.value) : last_gradient_op_;
      last_needed_op_ = std::min(last_needed_op_, last_op);
    }
  }

  void after_op(Replay& replay, int op) override {
    if (op > last_needed_op_ || !is_worth_keeping(replay, op)) {
      return;
    }
    plan_recomputing(replay, op);
    const auto keep = [&](int value) {
      if (!expects_to_recompute(value)) {
        replay.keep(value);
      }
    };
    replay.for_each_read(op, keep);
    for (const Result& result : trace_.results(op)) {
      keep(result.view.value);
    }
  }

  bool may_keep_from(int op) const override { return op <= last_needed_op_; }

  bool expects_to_recompute(int value) const override {
    return bytes_to_recompute_.contains(value);
  }

  // What-ifs run after blame, so the base's bad gradients can give their memory to the new ones.
  void before_what_if(Replay& base, const Replay& what_if) const override {
    for (int value = 0; value < std::ssize(trace_.values); ++value) {
      if (what_if.is_changed(value) && is_large_bad_gradient(base, value) &&
          !what_if.edits().ops.contains(trace_.producer(value))) {
        base.drop(value);
      }
    }
  }

 private:
  bool is_worth_keeping(Replay& replay, int op) const {
    const auto is_bad = [&](int value) {
      return replay.counts(value).value_or(Counts{}).bad() > 0;
    };
    bool reads_bad = false;
    replay.for_each_read(op, [&](int value) { reads_bad = reads_bad || is_bad(value); });
    const bool gives_bad = std::ranges::any_of(
        trace_.results(op), [&](const Result& result) { return is_bad(result.view.value); });
    // A `where` that discards NaN often gives the same result after a repair. If that result is
    // kept, the what-if can see so, and skip the ops that follow.
    const bool may_discard = reads_bad && &replay.root() == &replay && is_one_pass(replay.body(op));
    return (gives_bad || may_discard) && !(replay.is_large_step() && only_adds_mask(replay, op));
  }

  // A short chain of element ops is cheaper to run again than its results are to keep.
  void plan_recomputing(const Replay& replay, int op) {
    const std::span<const Result> results = trace_.results(op);
    if (!replay.is_large_step() || results.size() != 1 || !is_one_pass(replay.body(op))) {
      return;
    }
    const int value = results.front().view.value;
    int64_t bytes = bytes_of(trace_.values[value]);
    replay.for_each_read(op, [&](int operand) {
      const auto entry = bytes_to_recompute_.find(operand);
      bytes += entry == bytes_to_recompute_.end() ? 0 : entry->second;
    });
    if (is_large_bad_gradient(replay, value) && bytes <= kRecomputedCacheBytes) {
      bytes_to_recompute_[value] = bytes;
    }
  }

  const Trace& trace_;
  int last_needed_op_;
  int last_gradient_op_ = 0;
  // For each bad gradient that is not kept, the size of the chain that gives it back.
  std::unordered_map<int, int64_t> bytes_to_recompute_;
};

}  // namespace

std::shared_ptr<Retention> keep_for_blame(const Trace& trace) {
  return std::make_shared<BlameRetention>(trace);
}

}  // namespace nanhunt
