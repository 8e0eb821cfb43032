// A float32 or float64 tensor seen as a matrix whose rows and columns each span several axes.
#pragma once

#include "cpu/strided.h"
#include "cpu/tiling.h"
#include "tensor/tensor.h"

namespace nanhunt::cpu {

// Some consecutive rows or columns.
struct IndexRange {
  const Strided* all;
  Tile tile;

  int64_t size() const { return tile.length; }
  IndexRange part(Tile within) const { return {all, {tile.start + within.start, within.length}}; }

  void list_positions(std::vector<int64_t>& positions) const {
    positions.resize(tile.length);
    int64_t* next = positions.data();
    const int64_t step = all->step();
    all->for_each_run(tile.start, tile.length, [&](int64_t first, int64_t length) {
      for (int64_t i = 0; i < length; ++i) {
        *next++ = first + i * step;
      }
    });
  }
};

// An element's position is the sum of its row's and its column's.
struct UnfoldedPart {
  std::byte* buffer;
  DType dtype;
  IndexRange rows;
  IndexRange columns;
  // The elements of a row lie closest together, unless this is set.
  bool is_transposed = false;

  UnfoldedPart transposed() const { return {buffer, dtype, columns, rows, !is_transposed}; }
  UnfoldedPart part(Tile some_rows, Tile some_columns) const {
    return {buffer, dtype, rows.part(some_rows), columns.part(some_columns), is_transposed};
  }
};

class Unfolded {
 public:
  Unfolded(const Tensor& tensor, const Layout& rows, const Layout& columns)
      : buffer_(tensor.memory.get() + tensor.layout.offset * info(tensor.dtype).bytes),
        dtype_(tensor.dtype),
        rows_(rows, dtype_),
        columns_(columns, dtype_) {}

  // The part points into this object.
  UnfoldedPart part(Tile rows, Tile columns) const {
    return {buffer_, dtype_, {&rows_, rows}, {&columns_, columns}};
  }

 private:
  std::byte* buffer_;
  DType dtype_;
  Strided rows_;
  Strided columns_;
};

// result = left x right, where none is empty. Reads `right` in place. It vectorises across the
// result's rows, so it needs many of those to be fast.
void multiply_implicit(const UnfoldedPart& left, const UnfoldedPart& right,
                       const UnfoldedPart& result);

// The same through packed copies and BLAS. With `accumulate` it adds to the result, whose elements
// may then overlap. At most one factor may be transposed.
void multiply_im2col(const UnfoldedPart& left, const UnfoldedPart& right,
                     const UnfoldedPart& result, bool accumulate);

}  // namespace nanhunt::cpu
