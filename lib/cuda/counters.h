// Device memory in which kernels leave their counts and faults. It is read back in one copy for a
// whole batch of ops, since each wait for the device is slow.
#pragma once

#include <vector>

#include "cuda/kernels.h"

namespace nanhunt::cuda {

class DeviceCounters {
 public:
  struct Entry {
    Tensor words;  // Zero at first.
    size_t first;  // Their index in the result of close().
  };

  explicit DeviceCounters(Gpu& gpu) : gpu_(gpu) {}

  Entry add(int64_t word_count);
  // Waits for all work, gives all words, and starts again.
  std::vector<Word> close();

 private:
  Gpu& gpu_;
  std::vector<Tensor> pages_;
  int64_t used_ = 0;  // Of the last page.
};

}  // namespace nanhunt::cuda
