#include "cpu/avx512_gemm.h"
#include "cpu/blas.h"
#include "cpu/block_kernels.h"
#include "cpu/kernel_call.h"
#include "cpu/scan.h"
#include "cpu/strided.h"
#include "cpu/tiling.h"

namespace nanhunt::cpu {
namespace {

// Each tile repacks its operands, so larger tiles are cheaper, but give the threads fewer tasks.
constexpr int64_t kLargestTile = 1024;
constexpr int64_t kSmallestTile = 256;
// Smaller tiles are allowed if each still has kDeepProducts multiply-adds, as in a block of
// attention.
constexpr int64_t kSmallestDeepTile = 32;
constexpr int64_t kDeepProducts = int64_t{1} << 24;
constexpr int64_t kWantedTiles = 4;
constexpr int64_t kVectorUnit = 16;
// Multiply-adds that take as long as one element of a plain loop.
constexpr int64_t kProductsPerElement = 16;

// The batch of matrices on the last two axes of a tensor.
class MatrixStack {
 public:
  explicit MatrixStack(const TensorRef& ref) : buffer_(ref.buffer) {
    const auto& [shape, strides, offset] = ref.layout;
    const size_t last = shape.size() - 1;
    batch_ = axes_of(ref.layout, 0, last - 1).coalesced();
    batch_.offset = offset;
    matrix_ = {nullptr, ref.dtype, shape[last - 1], shape[last], strides[last - 1], strides[last]};
  }

  int64_t count() const { return batch_.size(); }
  int64_t rows() const { return matrix_.rows; }
  int64_t columns() const { return matrix_.columns; }
  DType dtype() const { return matrix_.dtype; }
  bool has_packed_rows() const { return matrix_.has_packed_rows(); }

  MatrixStack transposed() const {
    MatrixStack other = *this;
    other.matrix_ = matrix_.transposed();
    return other;
  }

  Matrix at(const RunContext& context, int64_t number) const {
    Matrix matrix = matrix_;
    matrix.data = context.buffers[buffer_] + batch_.locate(number) * info(matrix.dtype).bytes;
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

class DotStage {
 public:
  // The result has packed rows.
  DotStage(MatrixStack left, MatrixStack right, MatrixStack result, int counts)
      : left_(std::move(left)),
        right_(std::move(right)),
        result_(std::move(result)),
        counts_(counts),
        uses_avx512_(
            suits_avx512_gemm(result_.dtype(), result_.rows(), result_.columns(), left_.columns())),
        rows_(result_.rows(), kLargestTile, kVectorUnit),
        columns_(result_.columns(), uses_avx512_ ? kMostAvx512Columns : kLargestTile,
                 column_unit()) {
    // An odd tile would leave half of the threads waiting.
    if (uses_avx512_ && columns_.count() > 1 && tile_count() % 2 == 1) {
      const int64_t width = divide_up(result_.columns(), columns_.count() + 1);
      columns_ = Tiling(result_.columns(), width, kPanelColumns);
    }
    for (int64_t before = 0;
         before < tile_count() && tile_count() < kWantedTiles && is_worth_halving();) {
      before = tile_count();
      // The AVX-512 kernel repacks the columns for each tile of rows, so splitting columns is
      // cheaper.
      const bool by_columns = uses_avx512_ ? columns_.longest() >= 4 * kPanelColumns
                                           : columns_.longest() > rows_.longest();
      if (by_columns) {
        columns_ = Tiling(result_.columns(), divide_up(columns_.longest(), 2), column_unit());
      } else {
        rows_ = Tiling(result_.rows(), divide_up(rows_.longest(), 2), kVectorUnit);
      }
    }
  }

  void operator()(const RunContext& context) const {
    context.threads.split(tile_count(), tile_products() / kProductsPerElement + kProductsPerElement,
                          [&](int64_t begin, int64_t end) { run_tiles(context, begin, end); });
  }

 private:
  int64_t column_unit() const { return uses_avx512_ ? kPanelColumns : kVectorUnit; }
  int64_t tile_count() const { return result_.count() * rows_.count() * columns_.count(); }
  int64_t tile_products() const { return rows_.longest() * columns_.longest() * left_.columns(); }

  bool is_worth_halving() const {
    const int64_t smallest =
        tile_products() >= 2 * kDeepProducts ? kSmallestDeepTile : kSmallestTile;
    return std::max(rows_.longest(), columns_.longest()) >= 2 * smallest;
  }

  void run_tiles(const RunContext& context, int64_t begin, int64_t end) const {
    const int64_t depth = left_.columns();
    Counts counts;
    for (int64_t tile = begin; tile < end; ++tile) {
      const auto [column, width] = columns_[tile % columns_.count()];
      const auto [row, height] = rows_[tile / columns_.count() % rows_.count()];
      const int64_t batch = tile / columns_.count() / rows_.count();
      const Matrix out = result_.at(context, batch).part(row, height, column, width);
      const Matrix left = left_.at(context, batch).part(row, height, 0, depth);
      const Matrix right = right_.at(context, batch).part(0, depth, column, width);
      if (uses_avx512_) {
        multiply_avx512(left, right, out);
      } else {
        multiply(left, right, out);
      }
      if (counts_ != kNotScanned) {
        scan_matrix(out, counts);
      }
    }
    if (counts_ != kNotScanned) {
      merge_shared(context.counts[counts_], counts);
    }
  }

  MatrixStack left_;
  MatrixStack right_;
  MatrixStack result_;
  int counts_;
  bool uses_avx512_;
  Tiling rows_;
  Tiling columns_;
};

TensorRef blas_operand(Plan& plan, const TensorRef& ref, DType dtype) {
  if (suits_blas(ref.layout)) {
    return converted(plan, ref, dtype);
  }
  Layout distinct = ref.layout;
  for (size_t axis = 0; axis + 2 < distinct.shape.size(); ++axis) {
    distinct.shape[axis] = distinct.strides[axis] == 0 ? 1 : distinct.shape[axis];
  }
  return packed(plan, ref.with_layout(distinct), dtype).broadcast_to(ref.shape());
}

}  // namespace

TensorRef plan_dot(const KernelCall& call) {
  if (call.args[0].size() == 0) {
    return zeros(call.plan, call.type.dtype, call.type.shape);
  }
  const DType dtype = compute_type(call.type.dtype);
  const auto operand = [&](const TensorRef& ref) {
    // Converting can put a batch axis innermost.
    return blas_operand(call.plan, blas_operand(call.plan, ref, dtype), dtype);
  };
  const TensorRef left = operand(call.args[0]);
  const TensorRef right = operand(call.args[1]);
  const bool writes_target =
      call.target && call.target->dtype == dtype && suits_blas(call.target->layout);
  TensorRef result = writes_target ? *call.target : call.plan.temporary(dtype, call.type.shape);
  const MatrixStack a(left);
  const MatrixStack b(right);
  const MatrixStack c(result);
  const int counts = call.plan.scan_when_written(result);
  call.plan.add_stage({left.buffer, right.buffer, result.buffer},
                      c.has_packed_rows()
                          ? DotStage(a, b, c, counts)
                          : DotStage(b.transposed(), a.transposed(), c.transposed(), counts));
  return result;
}

}  // namespace nanhunt::cpu
