#include "blame/packed_mask.h"

#include <cstring>

namespace nanhunt {
namespace {

constexpr uint8_t kMoreBytes = 0x80;
constexpr int64_t kPackedBytesPerLine = 32;

int64_t run_length(const uint8_t* marks, int64_t most) {
  constexpr int64_t kStride = 64;
  int64_t length = 1;
  while (length + kStride <= most &&
         std::memcmp(marks + length - 1, marks + length, kStride) == 0) {
    length += kStride;
  }
  while (length < most && marks[length] == marks[0]) {
    ++length;
  }
  return length;
}

}  // namespace

PackedMask::PackedMask(const Mask& marks) : size_(std::ssize(marks)) {
  for (int64_t start = 0; start < size_;) {
    int64_t length = run_length(marks.data() + start, size_ - start);
    all_marks_ |= marks[start];
    runs_.push_back(marks[start]);
    start += length;
    for (; length >= kMoreBytes; length /= kMoreBytes) {
      runs_.push_back(static_cast<uint8_t>(length % kMoreBytes | kMoreBytes));
    }
    runs_.push_back(static_cast<uint8_t>(length));
  }
  runs_.shrink_to_fit();
}

PackedMask PackedMask::thinned(const Mask& marks, const Shape& shape) {
  PackedMask exact(marks);
  if (shape.size() < 2 || marks.empty()) {
    return exact;
  }
  const int64_t columns = shape.back();
  const int64_t rows = shape[shape.size() - 2];
  const int64_t lines = std::ssize(marks) / std::max(rows, columns);
  if (std::ssize(exact.runs_) <= kPackedBytesPerLine * lines) {
    return exact;
  }
  Mask kept(marks.size());
  Mask seen(lines);
  for (int64_t row = 0; row < std::ssize(marks) / columns; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      uint8_t& line = seen[rows > columns ? row / rows * columns + column : row];
      const uint8_t mark = marks[row * columns + column];
      kept[row * columns + column] = (mark & ~line) != 0 ? mark : 0;
      line |= mark;
    }
  }
  return PackedMask(kept);
}

Mask PackedMask::unpacked() const {
  Mask marks;
  marks.reserve(size_);
  for (auto next = runs_.begin(); next != runs_.end();) {
    const uint8_t mark = *next++;
    int64_t length = 0;
    int64_t weight = 1;
    for (bool more = true; more; weight *= kMoreBytes) {
      more = *next >= kMoreBytes;
      length += *next++ % kMoreBytes * weight;
    }
    marks.insert(marks.end(), length, mark);
  }
  return marks;
}

}  // namespace nanhunt
