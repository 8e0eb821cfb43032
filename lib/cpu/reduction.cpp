#include "cpu/reduction.h"

#include <cstring>

#include "kernels/attributes.h"

namespace nanhunt::cpu {
namespace {

// Reductions over rows shorter than this are vectorised across the results instead...
constexpr int64_t kShortRow = 16;
// ...if there are at least this many.
constexpr int64_t kFewResults = 32;
// How many elements are combined one after another before a new partial result begins.
constexpr int64_t kColumnChunk = 128;

// One pass, which combines chunks of `terms` elements into partial results for each of `results`.
struct ReductionPass {
  Loop loop;
  int value;
  int64_t results;
  int64_t terms;
  int64_t chunks;
  TensorRef partials;
};

// The loop runs over [results, terms], and the partials are [results, chunks].
void reduce_rows(const ReductionPass& pass, RowKernel kernel, const RunContext& context) {
  const int64_t width = info(pass.partials.dtype).bytes;
  std::byte* partials = context.buffers[pass.partials.buffer];
  const int64_t length = std::min(pass.terms, kBlock);
  context.threads.split(pass.results * pass.chunks, length, [&](int64_t begin, int64_t end) {
    LoopTask task(pass.loop, context);
    for (int64_t partial = begin; partial < end;) {
      const int64_t skipped = partial % pass.chunks * kBlock;
      const int64_t row_length = std::min(length, pass.terms - skipped);
      const int64_t rows = std::min(kBlock / length, end - partial);
      task.compute(partial / pass.chunks * pass.terms + skipped, rows * row_length);
      kernel(partials + partial * width, task.value(pass.value), rows, row_length);
      partial += rows;
    }
  });
}

// The loop runs over [terms, results], and the partials are [chunks, results].
void reduce_columns(const ReductionPass& pass, BlockKernel kernel, const RunContext& context) {
  const int64_t width = info(pass.partials.dtype).bytes;
  std::byte* partials = context.buffers[pass.partials.buffer];
  const int64_t blocks = divide_up(pass.results, kBlock);
  const int64_t cost = std::min(pass.results, kBlock) * std::min(pass.terms, kColumnChunk);
  context.threads.split(pass.chunks * blocks, cost, [&](int64_t begin, int64_t end) {
    LoopTask task(pass.loop, context, 2 * kBlock * width);
    std::byte* totals = task.spare();
    std::byte* next_totals = totals + kBlock * width;
    for (int64_t item = begin; item < end; ++item) {
      const int64_t chunk = item / blocks;
      const int64_t column = item % blocks * kBlock;
      const int64_t count = std::min(kBlock, pass.results - column);
      const int64_t first = chunk * kColumnChunk;
      for (int64_t term = first; term < std::min(first + kColumnChunk, pass.terms); ++term) {
        task.compute(term * pass.results + column, count);
        if (term == first) {
          std::memcpy(totals, task.value(pass.value), count * width);
        } else {
          kernel(next_totals, totals, task.value(pass.value), nullptr, count);
          std::swap(totals, next_totals);
        }
      }
      std::memcpy(partials + (chunk * pass.results + column) * width, totals, count * width);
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

TensorRef emit_reduction(Plan& plan, LoopBuilder& loop, int value, const Node& node) {
  const AxisSplit axes(loop.shape(), node.axes);
  if (element_count(loop.shape()) == 0) {
    const Tensor identity = empty_reduction(node.combine, loop.dtype(value));
    return plan.constant(identity).broadcast_to(axes.result_shape);
  }
  const int wide = loop.operand(value);
  const DType dtype = loop.dtype(wide);
  const int64_t results = element_count(axes.result_shape);
  const bool by_columns = axes.adjacent_terms < kShortRow && results >= kFewResults;
  const int64_t chunks = divide_up(axes.terms, by_columns ? kColumnChunk : kBlock);
  const TensorRef partials =
      plan.temporary(dtype, by_columns ? Shape{chunks, results} : Shape{results, chunks});

  ReductionPass pass{loop.build(LoopOrder(axes.order(by_columns)), wide),
                     wide,
                     results,
                     axes.terms,
                     chunks,
                     partials};
  std::vector<int> buffers = pass.loop.buffers();
  buffers.push_back(partials.buffer);
  if (by_columns) {
    const BlockKernel kernel = combine_kernel(node.combine, node.ignore_nan, dtype);
    plan.add_stage(buffers, std::bind_front(reduce_columns, std::move(pass), kernel));
  } else {
    const RowKernel kernel = row_kernel(node.combine, node.ignore_nan, dtype);
    plan.add_stage(buffers, std::bind_front(reduce_rows, std::move(pass), kernel));
  }

  const Layout result = Layout::row_major(axes.result_shape);
  if (chunks == 1) {
    return partials.with_layout(result);
  }
  Node rest = node;
  rest.axes = {by_columns ? 0 : 1};
  LoopBuilder next(plan, partials.shape());
  return emit_reduction(plan, next, next.load(partials), rest).with_layout(result);
}

}  // namespace nanhunt::cpu
