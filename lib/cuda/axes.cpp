#include <algorithm>
#include <bit>

#include "cuda/primitives.h"
#include "kernels/attributes.h"

namespace nanhunt::cuda {
namespace {

// When adjacent threads work on adjacent results, a block should cover 32 results, a warp's worth.
constexpr int64_t kTeamAcrossResults = kBlockThreads / 32;
// How many terms one thread combines in a row. More would leave threads idle, and let a sum drift.
constexpr int64_t kTermsPerThread = 8 * kLanes;

Word identity_of(const Combiner& combiner) {
  const bool is_extreme = combiner.combine == Combine::Max || combiner.combine == Combine::Min;
  if (is_extreme && combiner.ignore_nan && is_float(combiner.dtype)) {
    return bits_of(Tensor::from_values(combiner.dtype, {}, {NAN}));
  }
  return bits_of(empty_reduction(combiner.combine, combiner.dtype));
}

// The terms have a compute type and are not empty. Gives the totals, flat.
Tensor reduce_to_totals(KernelQueue& queue, const LazyTensor& terms, const Shape& axes,
                        const Combiner& combiner) {
  Shape order;
  Shape reduced;
  ReduceTerms job{};
  job.terms = 1;
  int64_t adjacent_terms = 1;
  for (int64_t axis = 0; axis < std::ssize(terms.shape()); ++axis) {
    const int64_t length = terms.shape()[axis];
    if (std::ranges::count(axes, axis) > 0) {
      reduced.push_back(axis);
      job.terms *= length;
      adjacent_terms *= length;
    } else {
      order.push_back(axis);
      adjacent_terms = length == 1 ? adjacent_terms : 1;
    }
  }
  order.insert(order.end(), reduced.begin(), reduced.end());

  job.program = terms.permuted_axes(order).program();
  job.combiner = combiner;
  job.identity = identity_of(combiner);
  job.results = terms.size() / job.terms;
  job.along_terms = adjacent_terms >= 8 || job.results < 8;
  const auto useful_team = std::bit_floor<uint64_t>(divide_up(job.terms, kLanes));
  job.team = static_cast<int>(
      std::min<uint64_t>(useful_team, job.along_terms ? kBlockThreads : kTeamAcrossResults));
  job.chunk_terms = job.team * kTermsPerThread;
  job.chunks = divide_up(job.terms, job.chunk_terms);
  Tensor partials = queue.gpu.allocate(combiner.dtype, {job.chunks, job.results});
  job.partials = device_view(partials);
  launch(queue.gpu, job);
  return job.chunks == 1 ? partials : reduce_to_totals(queue, LazyTensor(partials), {0}, combiner);
}

// Whether the order in which terms are combined changes no more than the last bits. In float64, a
// sum of narrower floats cannot overflow on the way; a product can.
bool is_associative(Combine combine, DType dtype) {
  return !is_float(dtype) || combine == Combine::Max || combine == Combine::Min ||
         (combine == Combine::Sum && dtype != DType::Float64);
}

void scan_last_axis(KernelQueue& queue, const Tensor& terms, const Tensor& totals,
                    const Combiner& combiner, bool in_chunks) {
  constexpr int64_t kChunkLength = 256;
  const int64_t length = terms.shape().back();
  ScanLines job{
      device_view(terms), device_view(totals), combiner, terms.size() / length, length, length, {}};
  Tensor carries;
  if (in_chunks && length > kChunkLength) {
    Layout chunks = terms.layout;
    chunks.shape.back() = (length - 1) / kChunkLength;
    chunks.shape.push_back(kChunkLength);
    chunks.strides.push_back(chunks.strides.back());
    chunks.strides.end()[-2] *= kChunkLength;
    const Layout lines = Layout::row_major({job.lines, (length - 1) / kChunkLength});
    const Tensor sums = reduce_to_totals(queue, LazyTensor(terms.with_layout(chunks)),
                                         {std::ssize(terms.shape())}, combiner);
    carries = queue.gpu.allocate(terms.dtype, lines.shape);
    scan_last_axis(queue, sums.with_layout(lines), carries, combiner, true);
    job.chunk_length = kChunkLength;
    job.carries = device_view(carries);
  }
  launch(queue.gpu, job);
}

}  // namespace

LazyTensor reduce(KernelQueue& queue, const LazyTensor& terms, const Shape& axes, Combine combine,
                  bool ignore_nan) {
  Shape shape = terms.shape();
  for (const int64_t axis : axes) {
    shape[axis] = 1;
  }
  if (terms.size() == 0) {
    return LazyTensor::constant(empty_reduction(combine, terms.dtype()), shape);
  }
  const LazyTensor wide = terms.widened();
  const Tensor totals = reduce_to_totals(
      queue, wide, axes, {combine, wide.dtype(), ignore_nan, queue.flush_denormals});
  return LazyTensor(totals.with_layout(Layout::row_major(shape))).converted(terms.dtype(), false);
}

// The lowest index at which the maximum or minimum occurs.
LazyTensor arg_reduce(KernelQueue& queue, const Node& node, const LazyTensor& terms) {
  using enum Primitive;
  const LazyTensor extreme = reduce(queue, terms, node.axes, node.combine, node.ignore_nan);
  LazyTensor matches = queue.apply(Eq, DType::Bool, {terms, extreme});
  if (is_float(terms.dtype())) {
    const LazyTensor both_nan = queue.apply(And, DType::Bool,
                                            {queue.apply(Ne, DType::Bool, {terms, terms}),
                                             queue.apply(Ne, DType::Bool, {extreme, extreme})});
    matches = queue.apply(Or, DType::Bool, {matches, both_nan});
  }
  Layout along{terms.shape(), Shape(terms.shape().size(), 0), 0};
  along.strides[node.axis()] = 1;
  const LazyTensor beyond = constant(DType::Int64, static_cast<double>(kMaxElements), {});
  const LazyTensor targets =
      queue.apply(Select, DType::Int64, {matches, LazyTensor::positions(along), beyond});
  return reduce(queue, targets, node.axes, Combine::Min);
}

LazyTensor scan(KernelQueue& queue, const Node& node, const LazyTensor& terms) {
  // A long running sum would drift in float32.
  const bool sums = node.combine == Combine::Sum || node.combine == Combine::LogSumExp;
  const DType dtype =
      sums && is_float(terms.dtype()) ? DType::Float64 : compute_type(terms.dtype());
  const Shape order = axis_last_order(terms.shape().size(), node.axis());
  const Tensor source = queue.stored(queue.converted(terms, dtype));
  const Tensor totals = queue.gpu.allocate(dtype, terms.shape());
  scan_last_axis(queue, source.with_layout(permuted(source.layout, order)),
                 totals.with_layout(permuted(totals.layout, order)),
                 {node.combine, dtype, node.ignore_nan, queue.flush_denormals},
                 is_associative(node.combine, terms.dtype()));
  return queue.converted(LazyTensor(totals), terms.dtype());
}

Sorted sort_lines(KernelQueue& queue, const LazyTensor& keys, bool descending) {
  const auto allocate = [&] {
    return Sorted{queue.gpu.allocate(keys.dtype(), keys.shape()),
                  queue.gpu.allocate(DType::Int64, keys.shape())};
  };
  Sorted sorted = allocate();
  Sorted merged = allocate();
  queue.write(keys, sorted.keys);
  const int64_t length = keys.shape().back();
  for (int64_t run = 1; run == 1 || run < length; run *= 2) {
    launch(queue.gpu, MergeRuns{sorted.keys.data<Word>(),
                                run == 1 ? nullptr : sorted.positions.data<int64_t>(),
                                merged.keys.data<Word>(), merged.positions.data<int64_t>(),
                                keys.size(), length, run, keys.dtype(), descending});
    std::swap(sorted, merged);
  }
  return sorted;
}

LazyTensor argsort(KernelQueue& queue, const Node& node, const LazyTensor& keys) {
  DType dtype = keys.dtype() == DType::UInt64 ? DType::UInt64 : DType::Int64;
  if (is_float(keys.dtype())) {
    dtype = DType::Float64;
  }
  const Shape order = axis_last_order(keys.shape().size(), node.axis());
  const Sorted sorted =
      sort_lines(queue, queue.converted(keys, dtype).permuted_axes(order), node.descending);
  return LazyTensor(sorted.positions).permuted_axes(inverse_order(order));
}

}  // namespace nanhunt::cuda
