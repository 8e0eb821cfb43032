// The values that outlive their last use: for good, or in a cache that drops the oldest first.
#include <algorithm>

#include "replay/replay.h"

namespace nanhunt {
namespace {

// Enough to hold every value of a small step, so that nothing of it is computed twice.
constexpr int64_t kCacheBytes = int64_t{256} << 20;
constexpr int64_t kLargeStepBytes = 4 * kCacheBytes;

}  // namespace

int64_t bytes_of(const ValueInfo& value) {
  return value.size * info(value.dtype).bytes;
}

bool Replay::has_large_values(const Trace& trace) {
  int64_t bytes = 0;
  return std::ranges::any_of(trace.values, [&](const ValueInfo& value) {
    bytes += value.producer == kNone ? 0 : bytes_of(value);
    return bytes > kLargeStepBytes;
  });
}

void Replay::keep(int value) {
  Held& held = held_[value];
  held.kept = held.memory != nullptr;
  held.owned = held.cached = false;
}

void Replay::add_to_cache(int value, bool make_room) {
  const bool is_recomputed = retention_ && retention_->expects_to_recompute(value);
  Cache& cache = is_recomputed ? recomputed_cache_ : cache_;
  const int64_t room = is_recomputed ? kRecomputedCacheBytes : kCacheBytes;
  const int64_t bytes = bytes_of(trace_.values[value]);
  // In a large step the cache would fill with the first few large values, which are seldom wanted.
  const bool is_unlikely = is_large_step_ && trace_.values[value].size >= kLargeElements &&
                           !edits_.ops.contains(trace_.producer(value));
  if (held_[value].kept || !held_[value].memory ||
      (!make_room && (is_unlikely || cache.bytes + bytes > room))) {
    return;
  }
  keep(value);
  held_[value].cached = true;
  cache.values.push_back(value);
  cache.bytes += bytes;
  while (cache.bytes > room && cache.values.size() > 1) {
    const int oldest = cache.values.front();
    cache.values.pop_front();
    cache.bytes -= bytes_of(trace_.values[oldest]);
    if (held_[oldest].cached) {
      held_[oldest].kept = held_[oldest].cached = false;
      released_.push_back(oldest);
    }
  }
}

}  // namespace nanhunt
