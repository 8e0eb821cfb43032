// A Mask stored as runs of equal marks, for marks that are kept long and seldom read.
#pragma once

#include "tensor/counts.h"

namespace nanhunt {

class PackedMask {
 public:
  explicit PackedMask(const Mask& marks);
  // Where the runs would outnumber the tensor's lines, it keeps only the first element of each line
  // that has each mark. Lines run along the longer of the last two axes.
  static PackedMask thinned(const Mask& marks, const Shape& shape);

  Mask unpacked() const;
  uint8_t all_marks() const { return all_marks_; }

 private:
  // For each run, its mark and then its length, seven bits in a byte.
  std::vector<uint8_t> runs_;
  int64_t size_;
  uint8_t all_marks_ = 0;
};

}  // namespace nanhunt
