// Memory for tensors. Touching a fresh page costs more than most kernels do, so large buffers are
// cut from arenas that stay mapped, and freed neighbours merge to serve other sizes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>

namespace nanhunt::cpu {

class BufferPool {
 public:
  BufferPool() = default;
  ~BufferPool();

  // Never null. Throws std::bad_alloc.
  std::byte* acquire(int64_t bytes);
  // `bytes` is the size that was passed to acquire().
  void release(std::byte* buffer, int64_t bytes);

 private:
  struct Arena {
    std::byte* start;
    int64_t bytes;
    std::map<std::byte*, int64_t> gaps;

    bool idle() const { return !gaps.empty() && gaps.begin()->second == bytes; }
    std::byte* take(int64_t wanted);
    void give_back(std::byte* buffer, int64_t size);
  };

  void add_arena(int64_t least_bytes);
  void unmap_idle_arenas(int64_t bytes_to_keep);

  std::mutex mutex_;
  std::list<Arena> arenas_;
};

}  // namespace nanhunt::cpu
