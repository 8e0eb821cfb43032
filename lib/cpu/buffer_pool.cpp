#include "cpu/buffer_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "tensor/paging.h"

namespace nanhunt::cpu {
namespace {

// The C library recycles smaller buffers well enough.
constexpr int64_t kPooledBytes = int64_t{64} << 10;
constexpr int64_t kArenaBytes = int64_t{1} << 30;
constexpr int64_t kIdleBytes = 2 * kArenaBytes;
// A small trace should not pay for clearing a huge page.
constexpr int64_t kSmallPageBytes = int64_t{2} << 20;

// One extra cache line keeps buffers of equal size from competing for the same cache sets.
int64_t padded(int64_t bytes) {
  return (bytes + 127) / 64 * 64;
}

}  // namespace

// First fit, since the pages at low addresses have been touched already.
std::byte* BufferPool::Arena::take(int64_t wanted) {
  const auto gap = std::ranges::find_if(gaps, [&](auto& each) { return each.second >= wanted; });
  if (gap == gaps.end()) {
    return nullptr;
  }
  const auto [buffer, size] = *gap;
  gaps.erase(gap);
  if (size > wanted) {
    gaps.emplace(buffer + wanted, size - wanted);
  }
  return buffer;
}

void BufferPool::Arena::give_back(std::byte* buffer, int64_t size) {
  if (const auto after = gaps.find(buffer + size); after != gaps.end()) {
    size += after->second;
    gaps.erase(after);
  }
  const auto gap = gaps.emplace(buffer, size).first;
  if (gap != gaps.begin()) {
    const auto before = std::prev(gap);
    if (before->first + before->second == buffer) {
      before->second += size;
      gaps.erase(gap);
    }
  }
}

BufferPool::~BufferPool() {
  unmap_idle_arenas(0);
}

std::byte* BufferPool::acquire(int64_t bytes) {
  if (bytes < kPooledBytes) {
    return static_cast<std::byte*>(operator new(bytes));
  }
  const std::lock_guard lock(mutex_);
  for (Arena& arena : arenas_) {
    if (std::byte* buffer = arena.take(padded(bytes))) {
      return buffer;
    }
  }
  unmap_idle_arenas(0);
  add_arena(padded(bytes));
  return arenas_.back().take(padded(bytes));
}

void BufferPool::release(std::byte* buffer, int64_t bytes) {
  if (bytes < kPooledBytes) {
    operator delete(buffer);
    return;
  }
  const std::lock_guard lock(mutex_);
  for (Arena& arena : arenas_) {
    if (buffer >= arena.start && buffer < arena.start + arena.bytes) {
      arena.give_back(buffer, padded(bytes));
    }
  }
  unmap_idle_arenas(kIdleBytes);
}

void BufferPool::add_arena(int64_t least_bytes) {
  int64_t bytes = std::max(least_bytes, kArenaBytes);
  std::byte* start = map_scratch(bytes);
  if (start == nullptr) {
    bytes = least_bytes;  // The address space may be limited.
    start = map_scratch(bytes);
  }
  if (start == nullptr) {
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  if (bytes > kSmallPageBytes && !has_memory_limit()) {
    madvise(start + kSmallPageBytes, bytes - kSmallPageBytes, MADV_HUGEPAGE);
  }
#endif
  arenas_.push_back({start, bytes, {{start, bytes}}});
}

void BufferPool::unmap_idle_arenas(int64_t bytes_to_keep) {
  int64_t idle_bytes = 0;
  arenas_.remove_if([&](const Arena& arena) {
    idle_bytes += arena.idle() ? arena.bytes : 0;
    const bool goes = arena.idle() && idle_bytes > bytes_to_keep;
    if (goes) {
      unmap(arena.start, arena.bytes);
    }
    return goes;
  });
}

}  // namespace nanhunt::cpu
