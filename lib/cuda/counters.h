// Words on the device in which kernels leave their counts and faults, to be read back at once.
#pragma once

#include <vector>

#include "cuda/kernels.h"

namespace nanhunt::cuda {

class DeviceCounters {
 public:
  struct Entry {
    Tensor words;  // Zero at first.
    size_t first;  // Their place in what close() gives.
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
