#include "cpu/blas.h"
#include "cpu/block_kernels.h"
#include "cpu/call.h"
#include "cpu/scan.h"
#include "cpu/strided.h"
#include "cpu/tiling.h"

namespace nanhunt::cpu {
namespace {

// Each tile packs its operands anew, so larger tiles are cheaper, but leave fewer tasks to share.
constexpr int64_t kLargestTile = 1024;
constexpr int64_t kSmallestTile = 256;
// Less will do where a tile is still this many multiply-adds, as in a block of attention.
constexpr int64_t kSmallestDeepTile = 32;
constexpr int64_t kDeepProducts = int64_t{1} << 24;
constexpr int64_t kWantedTiles = 4;
constexpr int64_t kVectorUnit = 16;
// Multiply-adds that take as long as one element of a plain loop.
constexpr int64_t kProductsPerElement = 16;

// The matrices on the last two axes of a place.
class MatrixStack {
 public:
  explicit MatrixStack(const Place& place) : buffer_(place.buffer) {
    const auto& [shape, strides, offset] = place.layout;
    const size_t last = shape.size() - 1;
    batch_ = axes_of(place.layout, 0, last - 1).coalesced();
    batch_.offset = offset;
    matrix_ = {nullptr,     place.dtype,       shape[last - 1],
               shape[last], strides[last - 1], strides[last]};
  }

  int64_t count() const { return batch_.size(); }
  int64_t rows() const { return matrix_.rows; }
  int64_t columns() const { return matrix_.columns; }

  Matrix at(const Frame& frame, int64_t number) const {
    Matrix matrix = matrix_;
    matrix.data = frame.buffers[buffer_] + batch_.locate(number) * info(matrix.dtype).bytes;
    return matrix;
  }

 private:
  int buffer_;
  Layout batch_;
  Matrix matrix_{};
};

void scan_matrix(const Matrix& matrix, Counts& counts) {
  const Matrix stored = matrix.has_packed_rows() ? matrix : matrix.transposed();
  if (stored.row_stride == stored.columns) {
    scan_packed(stored.dtype, stored.data, stored.rows * stored.columns, counts);
    return;
  }
  for (int64_t row = 0; row < stored.rows; ++row) {
    scan_packed(stored.dtype, stored.at(row, 0), stored.columns, counts);
  }
}

class DotStep {
 public:
  DotStep(const Place& left, const Place& right, const Place& result, int counts)
      : left_(left),
        right_(right),
        result_(result),
        counts_(counts),
        rows_(result_.rows(), kLargestTile, kVectorUnit),
        columns_(result_.columns(), kLargestTile, kVectorUnit) {
    while (tile_count() < kWantedTiles && is_worth_halving()) {
      if (rows_.longest() >= columns_.longest()) {
        rows_ = Tiling(result_.rows(), divide_up(rows_.longest(), 2), kVectorUnit);
      } else {
        columns_ = Tiling(result_.columns(), divide_up(columns_.longest(), 2), kVectorUnit);
      }
    }
  }

  void operator()(const Frame& frame) const {
    frame.threads.split(tile_count(), tile_products() / kProductsPerElement + kProductsPerElement,
                        [&](int64_t begin, int64_t end) { run_tiles(frame, begin, end); });
  }

 private:
  int64_t tile_count() const { return result_.count() * rows_.count() * columns_.count(); }
  int64_t tile_products() const { return rows_.longest() * columns_.longest() * left_.columns(); }

  bool is_worth_halving() const {
    const int64_t smallest =
        tile_products() >= 2 * kDeepProducts ? kSmallestDeepTile : kSmallestTile;
    return std::max(rows_.longest(), columns_.longest()) >= 2 * smallest;
  }

  void run_tiles(const Frame& frame, int64_t begin, int64_t end) const {
    const int64_t depth = left_.columns();
    Counts counts;
    for (int64_t tile = begin; tile < end; ++tile) {
      const auto [column, width] = columns_[tile % columns_.count()];
      const auto [row, height] = rows_[tile / columns_.count() % rows_.count()];
      const int64_t batch = tile / columns_.count() / rows_.count();
      const Matrix out = result_.at(frame, batch).part(row, height, column, width);
      multiply(left_.at(frame, batch).part(row, height, 0, depth),
               right_.at(frame, batch).part(0, depth, column, width), out);
      if (counts_ != kNotScanned) {
        scan_matrix(out, counts);
      }
    }
    if (counts_ != kNotScanned) {
      merge_shared(frame.counts[counts_], counts);
    }
  }

  MatrixStack left_;
  MatrixStack right_;
  MatrixStack result_;
  int counts_;
  Tiling rows_;
  Tiling columns_;
};

Place blas_operand(Plan& plan, const Place& place, DType dtype) {
  if (suits_blas(place.layout)) {
    return converted(plan, place, dtype);
  }
  Layout distinct = place.layout;
  for (size_t axis = 0; axis + 2 < distinct.shape.size(); ++axis) {
    distinct.shape[axis] = distinct.strides[axis] == 0 ? 1 : distinct.shape[axis];
  }
  return packed(plan, place.with_layout(distinct), dtype).broadcast_to(place.shape());
}

}  // namespace

Place plan_dot(const Call& call) {
  if (call.args[0].size() == 0) {
    return zeros(call.plan, call.type.dtype, call.type.shape);
  }
  const DType dtype = compute_type(call.type.dtype);
  const auto operand = [&](const Place& place) {
    // Converting can put a batch axis innermost.
    return blas_operand(call.plan, blas_operand(call.plan, place, dtype), dtype);
  };
  const Place left = operand(call.args[0]);
  const Place right = operand(call.args[1]);
  const bool at_home = call.home && call.home->dtype == dtype && suits_blas(call.home->layout);
  Place result = at_home ? *call.home : call.plan.temporary(dtype, call.type.shape);
  call.plan.add_step({left.buffer, right.buffer, result.buffer},
                     DotStep(left, right, result, call.plan.scan_when_written(result)));
  return result;
}

}  // namespace nanhunt::cpu
