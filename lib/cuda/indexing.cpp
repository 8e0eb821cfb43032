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

Picked pick(KernelQueue& queue, const Node& node, const Shape& source,
            std::span<const LazyTensor> indexes) {
  if (indexes.size() > kMaxAxes) {
    throw Unsupported(cat("more than ", kMaxAxes, " indexes"));
  }
  Shape common;
  for (const LazyTensor& index : indexes) {
    common = broadcast_shapes(common, index.shape());
  }
  Picked picked{queue.gpu.allocate(DType::Int64, common),
                Shape(source.begin() + std::ssize(indexes), source.end())};
  ResolveIndexes job{};
  std::vector<Tensor> kept;
  for (const LazyTensor& index : indexes) {
    kept.push_back(queue.stored(index.widened()));
    job.indexes[job.axis_count] = device_view(kept.back().broadcast_to(common));
    job.lengths[job.axis_count] = source[job.axis_count];
    ++job.axis_count;
  }
  job.count = element_count(common);
  job.wrap = node.wrap;
  job.clamp = node.out_of_range == OutOfRange::Clamp;
  job.rows = picked.rows.data<int64_t>();
  if (node.out_of_range == OutOfRange::Raise) {
    const DeviceCounters::Entry entry = queue.counters.add(kIndexFaultWords);
    job.fault = entry.words.data<Word>();
    queue.fault_tests.emplace_back(
        [node, source, first = entry.first](std::span<const Word> words) {
          if (words[first + kFaultRank] != 0) {
            const auto index = static_cast<int64_t>(words[first + kFaultIndex]);
            resolve_index(node, index, source[words[first + kFaultAxis]]);
          }
        });
  }
  launch(queue.gpu, job);
  return picked;
}

// Counts the true flags on the device, and gives the index of that counter.
size_t count_on_device(KernelQueue& queue, const LazyTensor& flags) {
  Shape axes(flags.shape().size());
  std::iota(axes.begin(), axes.end(), 0);
  const LazyTensor count = reduce(queue, flags.reinterpreted(DType::Int64), axes, Combine::Sum);
  const DeviceCounters::Entry entry = queue.counters.add(1);
  queue.write(queue.reshaped(count, {1}), entry.words);
  return entry.first;
}

}  // namespace

LazyTensor gather(KernelQueue& queue, const Node& node, std::span<const LazyTensor> args,
                  const Shape& shape) {
  const Picked picked = pick(queue, node, args[0].shape(), args.subspan(1));
  const Tensor source = queue.stored(args[0]);
  const Tensor result = queue.gpu.allocate(source.dtype, shape);
  launch(queue.gpu, GatherRows{device_view(source), device_view(result),
                               picked.rows.data<int64_t>(), element_count(picked.row_shape),
                               result.size(), bits_of(scalar_value(node, source.dtype))});
  return LazyTensor(result);
}

LazyTensor scatter(KernelQueue& queue, const Node& node, std::span<const LazyTensor> args) {
  const Picked picked = pick(queue, node, args[0].shape(), args.subspan(2));
  const bool only_moves = node.combine == Combine::Set;
  const Tensor result = queue.packed(only_moves ? args[0] : args[0].widened());
  const Tensor updates = queue.stored(only_moves ? args[1] : args[1].widened());
  const int64_t count = picked.rows.size();
  const Sorted sorted =
      sort_lines(queue, LazyTensor(picked.rows.with_layout(Layout::row_major({count}))), false);
  launch(queue.gpu,
         ScatterRows{device_view(updates.broadcast_to(picked.shape())),
                     device_view(result),
                     sorted.keys.data<int64_t>(),
                     sorted.positions.data<int64_t>(),
                     count,
                     element_count(picked.row_shape),
                     {node.combine, result.dtype, node.ignore_nan, queue.flush_denormals}});
  return LazyTensor(result).converted(args[0].dtype(), false);
}

// A stable sort puts the true elements first, in order.
LazyTensor nonzero(KernelQueue& queue, const Node& node, const LazyTensor& flags) {
  queue.fault_tests.emplace_back(
      [node, counter = count_on_device(queue, flags)](std::span<const Word> words) {
        require_recorded_size(node, static_cast<int64_t>(words[counter]));
      });
  if (node.shape[0] == 0 || node.shape[0] > flags.size()) {
    return constant(DType::Int64, 0, node.shape);
  }
  const LazyTensor keys = queue.reshaped(flags, {flags.size()}).reinterpreted(DType::Int64);
  return LazyTensor(
      sort_lines(queue, keys, true).positions.with_layout(Layout::row_major(node.shape)));
}

LazyTensor check(KernelQueue& queue, const Node& node, const LazyTensor& flags) {
  queue.fault_tests.emplace_back(
      [message = node.message, size = flags.size(),
       counter = count_on_device(queue, flags)](std::span<const Word> words) {
        if (static_cast<int64_t>(words[counter]) != size) {
          throw KernelFault(KernelFault::Kind::FailedCheck, message);
        }
      });
  return flags;
}

}  // namespace nanhunt::cuda
