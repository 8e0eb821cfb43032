#pragma once

#include "tensor/thread_pool.h"

namespace nanhunt::cpu {

struct Tile {
  int64_t start;
  int64_t length;
};

// Cuts [0, total) into nearly equal tiles of at most about `limit`.
class Tiling {
 public:
  // Tiles start at multiples of `unit`.
  Tiling(int64_t total, int64_t limit, int64_t unit = 1)
      : total_(total), length_(divide_up(divide_up(total, divide_up(total, limit)), unit) * unit) {}

  int64_t count() const { return divide_up(total_, length_); }
  int64_t longest() const { return std::min(length_, total_); }
  Tile operator[](int64_t number) const {
    return {number * length_, std::min(length_, total_ - number * length_)};
  }

 private:
  int64_t total_;
  int64_t length_;
};

}  // namespace nanhunt::cpu
