#include <algorithm>
#include <numeric>

#include "cuda/primitives.h"

namespace nanhunt::cuda {
namespace {

// A fold adds this many slices at most, one launch each. Beyond that, sorting is quicker.
constexpr int64_t kMostSlices = 256;

// Splits a fold into slices whose elements do not overlap, so that each slice is one launch without
// atomics. Gives the number of slices along each axis: 1 where a launch covers the whole axis.
Shape slice_counts(const Layout& targets) {
  Shape by_length(targets.shape.size());
  std::iota(by_length.begin(), by_length.end(), 0);
  std::ranges::stable_sort(by_length, std::greater(),
                           [&](int64_t axis) { return targets.shape[axis]; });
  Shape counts = targets.shape;
  Layout covered;
  for (const int64_t axis : by_length) {
    covered.shape.push_back(targets.shape[axis]);
    covered.strides.push_back(targets.strides[axis]);
    if (may_overlap(covered)) {
      covered.shape.pop_back();
      covered.strides.pop_back();
    } else {
      counts[axis] = 1;
    }
  }
  return counts;
}

Layout slice_at(Layout layout, const Shape& counts, int64_t number) {
  const Shape index = unravel(number, counts);
  for (int64_t axis = 0; axis < std::ssize(counts); ++axis) {
    if (counts[axis] > 1) {
      layout = sliced(std::move(layout), axis, index[axis], 1);
    }
  }
  return layout;
}

}  // namespace

LazyTensor bitcast(KernelQueue& queue, const LazyTensor& source, const TensorType& type) {
  const DType dtype = type.dtype == DType::Bool ? DType::UInt8 : type.dtype;
  const LazyTensor bits(Tensor{dtype, Layout::row_major(type.shape), queue.packed(source).memory});
  return dtype == type.dtype ? bits : queue.converted(bits, DType::Bool);
}

LazyTensor concat(KernelQueue& queue, std::span<const LazyTensor> parts, int64_t axis,
                  const Shape& shape) {
  const Tensor whole = queue.gpu.allocate(parts.front().dtype(), shape);
  int64_t begin = 0;
  for (const LazyTensor& part : parts) {
    queue.write(part, whole.with_layout(sliced(whole.layout, axis, begin, part.shape()[axis])));
    begin += part.shape()[axis];
  }
  return LazyTensor(whole);
}

LazyTensor pad(KernelQueue& queue, const LazyTensor& source, const LazyTensor& value,
               const Shape& low, const Shape& shape) {
  if (shape == source.shape()) {
    return source;
  }
  const Tensor whole = queue.packed(value.broadcast_to(shape));
  Layout inside = whole.layout;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    inside = sliced(std::move(inside), axis, low[axis], source.shape()[axis]);
  }
  queue.write(source, whole.with_layout(inside));
  return LazyTensor(whole);
}

LazyTensor fold(KernelQueue& queue, LazyTensor terms, Layout targets, const Shape& shape) {
  terms = terms.widened();
  const DType dtype = terms.dtype();
  if (terms.size() == 0) {
    return constant(dtype, 0, shape);
  }
  Shape repeated;
  for (int64_t axis = 0; axis < std::ssize(targets.shape); ++axis) {
    if (targets.strides[axis] == 0 && targets.shape[axis] > 1) {
      repeated.push_back(axis);
      targets.shape[axis] = 1;
    }
  }
  if (!repeated.empty()) {
    terms = reduce(queue, terms, repeated, Combine::Sum);
  }

  const Shape counts = slice_counts(targets);
  if (element_count(counts) > kMostSlices) {
    const Node sum{.primitive = Primitive::Scatter, .out_of_range = OutOfRange::Drop};
    const LazyTensor args[] = {constant(dtype, 0, {element_count(shape)}), terms,
                               LazyTensor::positions(targets)};
    return queue.reshaped(scatter(queue, sum, args), shape);
  }
  const Tensor totals = queue.packed(constant(dtype, 0, shape));
  const Layout all_terms = Layout::row_major(terms.shape());
  for (int64_t number = 0; number < element_count(counts); ++number) {
    const Tensor target = totals.with_layout(slice_at(targets, counts, number));
    const LazyTensor slice = queue.view(terms, slice_at(all_terms, counts, number));
    queue.write(queue.apply(Primitive::Add, dtype, {LazyTensor(target), slice}), target);
  }
  return LazyTensor(totals);
}

}  // namespace nanhunt::cuda
