// Which values a replay keeps after their last use, for the diagnosis that follows.
#include <algorithm>

#include "replay/replay.h"

namespace nanhunt {
namespace {

// Enough to hold every value of a small step, so that its diagnosis recomputes nothing.
constexpr int64_t kSpareBytes = int64_t{256} << 20;
constexpr int64_t kLargeStepBytes = 4 * kSpareBytes;
// The most that is computed to get back a gradient that was not kept.
constexpr int64_t kRemadeBytes = int64_t{64} << 20;

int64_t bytes_of(const ValueInfo& value) {
  return value.size * info(value.dtype).bytes;
}

bool is_large_spoiled_gradient(const Replay& replay, int value) {
  const Trace& trace = replay.trace();
  const std::optional<Counts>& counts = replay.counts(value);
  return !trace.is_leaf(value) && trace.values[value].size >= kLargeElements && counts &&
         counts->bad() > 0 && trace.site(trace.producer(value)).phase == Phase::Backward;
}

// Every layer of attention does so, and blame seldom comes there.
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

}  // namespace

bool Replay::is_large_step(const Trace& trace) {
  int64_t bytes = 0;
  return std::ranges::any_of(trace.values, [&](const ValueInfo& value) {
    bytes += value.producer == kNone ? 0 : bytes_of(value);
    return bytes > kLargeStepBytes;
  });
}

void Replay::keep(int value) {
  Held& held = held_[value];
  held.kept = held.memory != nullptr;
  held.owned = held.spare = false;
}

void Replay::keep_while_room(int value, bool make_room) {
  const bool is_remade = remaking_bytes_.contains(value);
  Spares& spares = is_remade ? remade_ : spares_;
  const int64_t room = is_remade ? kRemadeBytes : kSpareBytes;
  const int64_t bytes = bytes_of(trace_.values[value]);
  // The first few values of a large step are unlikely to be the ones asked for.
  const bool is_unlikely = is_large_step_ && trace_.values[value].size >= kLargeElements &&
                           !edits_.ops.contains(trace_.producer(value));
  if (held_[value].kept || !held_[value].memory ||
      (!make_room && (is_unlikely || spares.bytes + bytes > room))) {
    return;
  }
  keep(value);
  held_[value].spare = true;
  spares.values.push_back(value);
  spares.bytes += bytes;
  while (spares.bytes > room && spares.values.size() > 1) {
    const int oldest = spares.values.front();
    spares.values.pop_front();
    spares.bytes -= bytes_of(trace_.values[oldest]);
    if (held_[oldest].spare) {
      held_[oldest].kept = held_[oldest].spare = false;
      released_.push_back(oldest);
    }
  }
}

void Replay::keep_for_blame(int op) {
  const auto is_bad = [&](int value) { return counts_[value] && counts_[value]->bad() > 0; };
  const std::span<const Result> results = trace_.results(op);
  bool reads_bad = false;
  int64_t remaking = 0;
  for_each_read(op, [&](int value) {
    reads_bad = reads_bad || is_bad(value);
    const auto entry = remaking_bytes_.find(value);
    remaking += entry == remaking_bytes_.end() ? 0 : entry->second;
  });
  const bool gives_bad =
      std::ranges::any_of(results, [&](const Result& result) { return is_bad(result.view.value); });
  // A repair before a `where` often leaves its result as it was, and a what-if that can see so
  // stops there.
  const bool discards = reads_bad && base_ == nullptr && is_one_pass(body(op));
  if ((!gives_bad && !discards) || (is_large_step_ && only_adds_mask(*this, op))) {
    return;
  }
  // Fresh memory costs more than a pass over the elements does.
  if (is_large_step_ && results.size() == 1 && is_one_pass(body(op))) {
    const int value = results.front().view.value;
    remaking += bytes_of(trace_.values[value]);
    if (is_large_spoiled_gradient(*this, value) && remaking <= kRemadeBytes) {
      remaking_bytes_[value] = remaking;
    }
  }
  const auto keep_unless_remade = [&](int value) {
    if (!remaking_bytes_.contains(value)) {
      keep(value);
    }
  };
  for_each_read(op, keep_unless_remade);
  for (const Result& result : results) {
    keep_unless_remade(result.view.value);
  }
}

// Blame is done with them by now, and their memory serves the new ones.
void Replay::drop_spoiled_gradients_of_base() {
  for (int value = 0; value < std::ssize(held_); ++value) {
    if (changed_[value] && is_large_spoiled_gradient(*base_, value) &&
        !edits_.ops.contains(trace_.producer(value))) {
      base_->held_[value] = {};
    }
  }
}

}  // namespace nanhunt
