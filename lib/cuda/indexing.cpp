// The primitives that can raise. A fault is only noted in the counters, and the work goes on
// safely.
#include <numeric>

#include "cuda/primitives.h"
#include "kernels/attributes.h"
#include "kernels/backend.h"
#include "tensor/error.h"

namespace nanhunt::cuda {
namespace {

// The rows of a tensor that indexes pick.
struct Picked {
  Tensor rows;  // Packed int64: a row's number, or kNoIndex.
  Shape row_shape;

  Shape shape() const {
    Shape all = rows.shape();
    all.insert(all.end(), row_shape.begin(), row_shape.end());
    return all;
  }
};

Picked pick(Work& work, const Node& node, const Shape& source, std::span<const Formula> indexes) {
  if (indexes.size() > kMaxAxes) {
    throw Unsupported(cat("more than ", kMaxAxes, " indexes"));
  }
  Shape common;
  for (const Formula& index : indexes) {
    common = broadcast_shapes(common, index.shape());
  }
  Picked picked{work.gpu.allocate(DType::Int64, common),
                Shape(source.begin() + std::ssize(indexes), source.end())};
  ResolveIndexes job{};
  std::vector<Tensor> kept;
  for (const Formula& index : indexes) {
    kept.push_back(work.stored(index.widened()));
    job.indexes[job.axis_count] = strided(kept.back().broadcast_to(common));
    job.lengths[job.axis_count] = source[job.axis_count];
    ++job.axis_count;
  }
  job.count = element_count(common);
  job.wrap = node.wrap;
  job.clamp = node.out_of_range == OutOfRange::Clamp;
  job.rows = picked.rows.data<int64_t>();
  if (node.out_of_range == OutOfRange::Raise) {
    const DeviceCounters::Entry entry = work.counters.add(kIndexFaultWords);
    job.fault = entry.words.data<Word>();
    work.fault_tests.emplace_back([node, source, first = entry.first](std::span<const Word> words) {
      if (words[first + kFaultRank] != 0) {
        const auto index = static_cast<int64_t>(words[first + kFaultIndex]);
        resolve_index(node, index, source[words[first + kFaultAxis]]);
      }
    });
  }
  launch(work.gpu, job);
  return picked;
}

// Has the counters count the true flags, and gives the count's place in it.
size_t count_on_device(Work& work, const Formula& flags) {
  Shape axes(flags.shape().size());
  std::iota(axes.begin(), axes.end(), 0);
  const Formula count = reduce(work, flags.reinterpreted(DType::Int64), axes, Combine::Sum);
  const DeviceCounters::Entry entry = work.counters.add(1);
  work.write(work.reshaped(count, {1}), entry.words);
  return entry.first;
}

}  // namespace

Formula gather(Work& work, const Node& node, std::span<const Formula> args, const Shape& shape) {
  const Picked picked = pick(work, node, args[0].shape(), args.subspan(1));
  const Tensor source = work.stored(args[0]);
  const Tensor result = work.gpu.allocate(source.dtype, shape);
  launch(work.gpu, GatherRows{strided(source), strided(result), picked.rows.data<int64_t>(),
                              element_count(picked.row_shape), result.size(),
                              bits_of(scalar_value(node, source.dtype))});
  return Formula(result);
}

Formula scatter(Work& work, const Node& node, std::span<const Formula> args) {
  const Picked picked = pick(work, node, args[0].shape(), args.subspan(2));
  const bool only_moves = node.combine == Combine::Set;
  const Tensor result = work.packed(only_moves ? args[0] : args[0].widened());
  const Tensor updates = work.stored(only_moves ? args[1] : args[1].widened());
  const int64_t count = picked.rows.size();
  const Sorted sorted =
      sort_lines(work, Formula(picked.rows.with_layout(Layout::row_major({count}))), false);
  launch(work.gpu,
         ScatterRows{strided(updates.broadcast_to(picked.shape())),
                     strided(result),
                     sorted.keys.data<int64_t>(),
                     sorted.positions.data<int64_t>(),
                     count,
                     element_count(picked.row_shape),
                     {node.combine, result.dtype, node.ignore_nan, work.flush_denormals}});
  return Formula(result).converted(args[0].dtype(), false);
}

// A stable sort puts the true elements first, in order.
Formula nonzero(Work& work, const Node& node, const Formula& flags) {
  work.fault_tests.emplace_back(
      [node, place = count_on_device(work, flags)](std::span<const Word> words) {
        require_recorded_size(node, static_cast<int64_t>(words[place]));
      });
  if (node.shape[0] == 0 || node.shape[0] > flags.size()) {
    return constant(DType::Int64, 0, node.shape);
  }
  const Formula keys = work.reshaped(flags, {flags.size()}).reinterpreted(DType::Int64);
  return Formula(sort_lines(work, keys, true).positions.with_layout(Layout::row_major(node.shape)));
}

Formula check(Work& work, const Node& node, const Formula& flags) {
  work.fault_tests.emplace_back(
      [message = node.message, size = flags.size(),
       place = count_on_device(work, flags)](std::span<const Word> words) {
        if (static_cast<int64_t>(words[place]) != size) {
          throw KernelFault(KernelFault::Kind::FailedCheck, message);
        }
      });
  return flags;
}

}  // namespace nanhunt::cuda
