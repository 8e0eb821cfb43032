#include <algorithm>
#include <bit>

#include "cuda/primitives.h"
#include "kernels/attributes.h"

namespace nanhunt::cuda {
namespace {

// Where neighbouring threads take neighbouring results, a block should span a warp's worth.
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
Tensor reduce_to_totals(Work& work, const Formula& terms, const Shape& axes,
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

  job.program = terms.reordered(order).program();
  job.combiner = combiner;
  job.identity = identity_of(combiner);
  job.results = terms.size() / job.terms;
  job.along_terms = adjacent_terms >= 8 || job.results < 8;
  const auto useful_team = std::bit_floor<uint64_t>(divide_up(job.terms, kLanes));
  job.team = static_cast<int>(
      std::min<uint64_t>(useful_team, job.along_terms ? kBlockThreads : kTeamAcrossResults));
  job.piece_terms = job.team * kTermsPerThread;
  job.pieces = divide_up(job.terms, job.piece_terms);
  Tensor partials = work.gpu.allocate(combiner.dtype, {job.pieces, job.results});
  job.partials = strided(partials);
  launch(work.gpu, job);
  return job.pieces == 1 ? partials : reduce_to_totals(work, Formula(partials), {0}, combiner);
}

// Whether the order in which terms are combined changes no more than the last bits. In float64, a
// sum of narrower floats cannot overflow on the way; a product can.
bool is_associative(Combine combine, DType dtype) {
  return !is_float(dtype) || combine == Combine::Max || combine == Combine::Min ||
         (combine == Combine::Sum && dtype != DType::Float64);
}

void scan_last_axis(Work& work, const Tensor& terms, const Tensor& totals, const Combiner& combiner,
                    bool in_pieces) {
  constexpr int64_t kPieceLength = 256;
  const int64_t length = terms.shape().back();
  ScanLines job{strided(terms), strided(totals), combiner, terms.size() / length,
                length,         length,          {}};
  Tensor carries;
  if (in_pieces && length > kPieceLength) {
    Layout pieces = terms.layout;
    pieces.shape.back() = (length - 1) / kPieceLength;
    pieces.shape.push_back(kPieceLength);
    pieces.strides.push_back(pieces.strides.back());
    pieces.strides.end()[-2] *= kPieceLength;
    const Layout lines = Layout::row_major({job.lines, (length - 1) / kPieceLength});
    const Tensor sums = reduce_to_totals(work, Formula(terms.with_layout(pieces)),
                                         {std::ssize(terms.shape())}, combiner);
    carries = work.gpu.allocate(terms.dtype, lines.shape);
    scan_last_axis(work, sums.with_layout(lines), carries, combiner, true);
    job.piece_length = kPieceLength;
    job.carries = strided(carries);
  }
  launch(work.gpu, job);
}

}  // namespace

Formula reduce(Work& work, const Formula& terms, const Shape& axes, Combine combine,
               bool ignore_nan) {
  Shape shape = terms.shape();
  for (const int64_t axis : axes) {
    shape[axis] = 1;
  }
  if (terms.size() == 0) {
    return Formula::constant(empty_reduction(combine, terms.dtype()), shape);
  }
  const Formula wide = terms.widened();
  const Tensor totals =
      reduce_to_totals(work, wide, axes, {combine, wide.dtype(), ignore_nan, work.flush_denormals});
  return Formula(totals.with_layout(Layout::row_major(shape))).converted(terms.dtype(), false);
}

// The least position that holds the extreme.
Formula arg_reduce(Work& work, const Node& node, const Formula& terms) {
  using enum Primitive;
  const Formula extreme = reduce(work, terms, node.axes, node.combine, node.ignore_nan);
  Formula matches = work.apply(Eq, DType::Bool, {terms, extreme});
  if (is_float(terms.dtype())) {
    const Formula both_nan = work.apply(And, DType::Bool,
                                        {work.apply(Ne, DType::Bool, {terms, terms}),
                                         work.apply(Ne, DType::Bool, {extreme, extreme})});
    matches = work.apply(Or, DType::Bool, {matches, both_nan});
  }
  Layout along{terms.shape(), Shape(terms.shape().size(), 0), 0};
  along.strides[node.axis()] = 1;
  const Formula beyond = constant(DType::Int64, static_cast<double>(kMaxElements), {});
  const Formula places =
      work.apply(Select, DType::Int64, {matches, Formula::positions(along), beyond});
  return reduce(work, places, node.axes, Combine::Min);
}

Formula scan(Work& work, const Node& node, const Formula& terms) {
  // A long running sum would drift in float32.
  const bool sums = node.combine == Combine::Sum || node.combine == Combine::LogSumExp;
  const DType dtype =
      sums && is_float(terms.dtype()) ? DType::Float64 : compute_type(terms.dtype());
  const Shape order = axis_last_order(terms.shape().size(), node.axis());
  const Tensor source = work.stored(work.converted(terms, dtype));
  const Tensor totals = work.gpu.allocate(dtype, terms.shape());
  scan_last_axis(work, source.with_layout(permuted(source.layout, order)),
                 totals.with_layout(permuted(totals.layout, order)),
                 {node.combine, dtype, node.ignore_nan, work.flush_denormals},
                 is_associative(node.combine, terms.dtype()));
  return work.converted(Formula(totals), terms.dtype());
}

Sorted sort_lines(Work& work, const Formula& keys, bool descending) {
  const auto allocate = [&] {
    return Sorted{work.gpu.allocate(keys.dtype(), keys.shape()),
                  work.gpu.allocate(DType::Int64, keys.shape())};
  };
  Sorted sorted = allocate();
  Sorted merged = allocate();
  work.write(keys, sorted.keys);
  const int64_t length = keys.shape().back();
  for (int64_t run = 1; run == 1 || run < length; run *= 2) {
    launch(work.gpu, MergeRuns{sorted.keys.data<Word>(),
                               run == 1 ? nullptr : sorted.positions.data<int64_t>(),
                               merged.keys.data<Word>(), merged.positions.data<int64_t>(),
                               keys.size(), length, run, keys.dtype(), descending});
    std::swap(sorted, merged);
  }
  return sorted;
}

Formula argsort(Work& work, const Node& node, const Formula& keys) {
  DType dtype = keys.dtype() == DType::UInt64 ? DType::UInt64 : DType::Int64;
  if (is_float(keys.dtype())) {
    dtype = DType::Float64;
  }
  const Shape order = axis_last_order(keys.shape().size(), node.axis());
  const Sorted sorted =
      sort_lines(work, work.converted(keys, dtype).reordered(order), node.descending);
  return Formula(sorted.positions).reordered(inverse_order(order));
}

}  // namespace nanhunt::cuda
