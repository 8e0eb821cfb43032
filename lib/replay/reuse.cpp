// What a what-if takes from an earlier replay. An op that reads the same bits as it did there gives
// the same bits, so it need not run, and the outcome is exactly that of running it.
//
// Say a guard changes sqrt(x), and `where` then discards the changed elements. Its result equals
// the base's, which spares the rest of the forward pass. The guarded gradient equals that of the
// what-if that made the NaN harmless, which spares the rest of the step.
#include <algorithm>
#include <cstring>

#include "replay/replay.h"

namespace nanhunt {
namespace {

// A copy of a replay costs about 100 bytes for each value.
constexpr size_t kMostRememberedValues = size_t{1} << 17;
constexpr int64_t kMostRememberedBytes = int64_t{64} << 20;

bool have_same_bits(const Tensor& first, const Tensor& second) {
  return first.type() == second.type() &&
         std::memcmp(first.memory.get(), second.memory.get(), first.bytes()) == 0;
}

}  // namespace

// A device would have to be waited for after each op, and a listener must hear of every op.
bool Replay::may_reuse() const {
  return base_ != nullptr && base_->has_run_ && device_ == nullptr && !options_.on_op &&
         !options_.on_output;
}

const Replay* Replay::find_same_run(int op) const {
  for (const Replay* other : {base_, base_->last_finite_.get()}) {
    if (other == nullptr || (other->stop_ && op >= other->stop_->op)) {
      continue;
    }
    bool alike = !edits_.ops.contains(op) && !other->edits_.ops.contains(op);
    for_each_read(op,
                  [&](int value) { alike = alike && versions_[value] == other->versions_[value]; });
    for (const Result& result : trace_.results(op)) {
      const int value = result.view.value;
      alike = alike && other->counts_[value] && is_pinned(value) == other->is_pinned(value);
    }
    if (alike) {
      return other;
    }
  }
  return nullptr;
}

void Replay::compare_results(int op) {
  for (const Result& result : trace_.results(op)) {
    const int value = result.view.value;
    for (Replay* other : {base_, base_->last_finite_.get()}) {
      if (other != nullptr && versions_[value] != kUnedited && held_[value].memory &&
          other->is_available(value) && have_same_bits(available(value), other->available(value))) {
        versions_[value] = other->versions_[value];
        break;
      }
    }
  }
}

void Replay::take_observations(int op, const Replay& other) {
  if (const auto decision = other.decisions_.find(op); decision != other.decisions_.end()) {
    decisions_[op] = decision->second;
  }
  for (const Result& result : trace_.results(op)) {
    const int value = result.view.value;
    counts_[value] = other.counts_[value];
    const auto [first, last] = outputs_by_value_.equal_range(value);
    for (auto entry = first; entry != last; ++entry) {
      output_counts_[entry->second] = other.output_counts_[entry->second];
    }
    if (&other != base_ && other.held_[value].memory) {
      held_[value] = other.held_[value];
    }
  }
}

void Replay::execute_or_reuse(const std::vector<int>& ops) {
  std::vector<std::pair<int, const Replay*>> reused;
  std::vector<int> planned;
  note_last_uses(ops);
  for (size_t next = 0; next < ops.size() && !stop_; ++next) {
    const int op = ops[next];
    if (const Replay* other = find_same_run(op)) {
      for (const Result& result : trace_.results(op)) {
        versions_[result.view.value] = other->versions_[result.view.value];
      }
      reused.emplace_back(op, other);
      if (planned.empty()) {
        release_dead(op, kNone);
      }
      continue;
    }
    // Recomputing operands op by op would take quadratic time, so from the first that is missing,
    // all the rest is planned at once.
    bool is_ready = planned.empty();
    for_each_read(op, [&](int value) { is_ready = is_ready && is_available(value); });
    if (is_ready) {
      execute_batch({&op, 1}, kNone);
      report_progress(next + 1, ops.size());
    } else {
      planned.push_back(op);
    }
  }

  planned = with_missing_ancestors(planned);
  std::ranges::fill(last_use_, kNone);
  note_last_uses(planned);
  for (size_t value = 0; value < held_.size(); ++value) {
    if (last_use_[value] == kNone && !held_[value].kept) {
      held_[value] = {};
    }
  }
  execute(planned, kNone);
  for (const auto& [op, other] : reused) {
    if (!stop_ || op < stop_->op) {
      take_observations(op, *other);
    }
  }
  remember_if_finite();
}

void Replay::remember_if_finite() {
  const auto is_bad = [&](const auto& entry) {
    const Output& output = trace_.outputs[entry.second];
    return output.role <= OutputRole::Gradient && !output.excused &&
           output_counts_[entry.second].value_or(Counts{}).bad() > 0;
  };
  if (stop_ || held_.size() > kMostRememberedValues ||
      std::ranges::any_of(outputs_by_value_, is_bad)) {
    return;
  }
  // Only the edited results and the loss are kept. A later what-if starts to equal this one at an
  // edited op, and then takes its loss from here.
  const auto copy = std::make_shared<Replay>(*this);
  std::ranges::fill(copy->held_, Held{});
  int64_t room = kMostRememberedBytes;
  for (const int value : cache_.values) {
    const int64_t bytes = trace_.values[value].size * info(held_[value].dtype).bytes;
    if (edits_.ops.contains(trace_.producer(value)) && bytes <= room) {
      room -= bytes;
      copy->held_[value] = held_[value];
    }
  }
  for (const Output& output : trace_.outputs) {
    if (output.role == OutputRole::Loss) {
      copy->held_[output.view.value] = held_[output.view.value];
    }
  }
  copy->edits_.leaves.clear();
  for (auto& [op, edit] : copy->edits_.ops) {
    edit = {};
  }
  base_->last_finite_ = copy;
}

}  // namespace nanhunt
