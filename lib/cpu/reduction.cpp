#include "cpu/reduction.h"

#include <cstring>

#include "kernels/attributes.h"

namespace nanhunt::cpu {
namespace {

// With fewer neighbours to combine than this, vectors run across the results instead...
constexpr int64_t kShortRow = 16;
// ...if there are at least this many.
constexpr int64_t kFewResults = 32;
// How many elements are combined one after another before a new partial result begins.
constexpr int64_t kColumnPiece = 128;

// One pass, which combines pieces of `terms` elements into partial results for each of `results`.
struct Pass {
  Loop loop;
  int value;
  int64_t results;
  int64_t terms;
  int64_t pieces;
  Place partials;
};

// The loop runs over [results, terms], and the partials are [results, pieces].
void reduce_rows(const Pass& pass, RowKernel kernel, const Frame& frame) {
  const int64_t width = info(pass.partials.dtype).bytes;
  std::byte* partials = frame.buffers[pass.partials.buffer];
  const int64_t length = std::min(pass.terms, kBlock);
  frame.threads.split(pass.results * pass.pieces, length, [&](int64_t begin, int64_t end) {
    LoopTask task(pass.loop, frame);
    for (int64_t partial = begin; partial < end;) {
      const int64_t skipped = partial % pass.pieces * kBlock;
      const int64_t row_length = std::min(length, pass.terms - skipped);
      const int64_t rows = std::min(kBlock / length, end - partial);
      task.compute(partial / pass.pieces * pass.terms + skipped, rows * row_length);
      kernel(partials + partial * width, task.value(pass.value), rows, row_length);
      partial += rows;
    }
  });
}

// The loop runs over [terms, results], and the partials are [pieces, results].
void reduce_columns(const Pass& pass, BlockKernel kernel, const Frame& frame) {
  const int64_t width = info(pass.partials.dtype).bytes;
  std::byte* partials = frame.buffers[pass.partials.buffer];
  const int64_t blocks = divide_up(pass.results, kBlock);
  const int64_t cost = std::min(pass.results, kBlock) * std::min(pass.terms, kColumnPiece);
  frame.threads.split(pass.pieces * blocks, cost, [&](int64_t begin, int64_t end) {
    LoopTask task(pass.loop, frame, 2 * kBlock * width);
    std::byte* totals = task.spare();
    std::byte* next_totals = totals + kBlock * width;
    for (int64_t item = begin; item < end; ++item) {
      const int64_t piece = item / blocks;
      const int64_t column = item % blocks * kBlock;
      const int64_t count = std::min(kBlock, pass.results - column);
      const int64_t first = piece * kColumnPiece;
      for (int64_t term = first; term < std::min(first + kColumnPiece, pass.terms); ++term) {
        task.compute(term * pass.results + column, count);
        if (term == first) {
          std::memcpy(totals, task.value(pass.value), count * width);
        } else {
          kernel(next_totals, totals, task.value(pass.value), nullptr, count);
          std::swap(totals, next_totals);
        }
      }
      std::memcpy(partials + (piece * pass.results + column) * width, totals, count * width);
    }
  });
}

// The axes of a shape, split by whether they are reduced.
struct AxisSplit {
  Shape kept;
  Shape reduced;
  Shape result_shape;
  int64_t terms = 1;
  int64_t adjacent_terms = 1;  // Those on the last axes.

  AxisSplit(const Shape& shape, const Shape& axes) : result_shape(shape) {
    for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      if (std::ranges::count(axes, axis) > 0) {
        reduced.push_back(axis);
        result_shape[axis] = 1;
        terms *= shape[axis];
        adjacent_terms *= shape[axis];
      } else {
        kept.push_back(axis);
        adjacent_terms = shape[axis] == 1 ? adjacent_terms : 1;
      }
    }
  }

  Shape order(bool reduced_first) const {
    Shape all = kept;
    all.insert(reduced_first ? all.begin() : all.end(), reduced.begin(), reduced.end());
    return all;
  }
};

}  // namespace

Place emit_reduction(Plan& plan, LoopBuilder& loop, int value, const Node& node) {
  const AxisSplit axes(loop.shape(), node.axes);
  if (element_count(loop.shape()) == 0) {
    const Tensor identity = empty_reduction(node.combine, loop.dtype(value));
    return plan.constant(identity).broadcast_to(axes.result_shape);
  }
  const int wide = loop.operand(value);
  const DType dtype = loop.dtype(wide);
  const int64_t results = element_count(axes.result_shape);
  const bool by_columns = axes.adjacent_terms < kShortRow && results >= kFewResults;
  const int64_t pieces = divide_up(axes.terms, by_columns ? kColumnPiece : kBlock);
  const Place partials =
      plan.temporary(dtype, by_columns ? Shape{pieces, results} : Shape{results, pieces});

  Pass pass{
      loop.build(Walk(axes.order(by_columns)), wide), wide, results, axes.terms, pieces, partials};
  std::vector<int> buffers = pass.loop.buffers();
  buffers.push_back(partials.buffer);
  if (by_columns) {
    const BlockKernel kernel = combine_kernel(node.combine, node.ignore_nan, dtype);
    plan.add_step(buffers, std::bind_front(reduce_columns, std::move(pass), kernel));
  } else {
    const RowKernel kernel = row_kernel(node.combine, node.ignore_nan, dtype);
    plan.add_step(buffers, std::bind_front(reduce_rows, std::move(pass), kernel));
  }

  const Layout result = Layout::row_major(axes.result_shape);
  if (pieces == 1) {
    return partials.with_layout(result);
  }
  Node rest = node;
  rest.axes = {by_columns ? 0 : 1};
  LoopBuilder next(plan, partials.shape());
  return emit_reduction(plan, next, next.load(partials), rest).with_layout(result);
}

}  // namespace nanhunt::cpu
