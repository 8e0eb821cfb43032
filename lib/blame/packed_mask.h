// A Mask stored as runs of equal marks, for marks that are kept long and seldom read.
#pragma once

#include "tensor/counts.h"

namespace nanhunt {

class PackedMask {
 public:
  explicit PackedMask(const Mask& marks);
  // Lossy, for marks that pack badly: in each row of a matrix, it keeps only the first element that
  // has each mark. In a matrix with more rows than columns, it does so for each column.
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
