#include <algorithm>
#include <numeric>

#include "cuda/primitives.h"

namespace nanhunt::cuda {
namespace {

// A fold adds this many slices at most, one launch each. Beyond that, sorting is quicker.
constexpr int64_t kMostSlices = 256;

// 1 for the axes that one launch can cover, longest first, and the length of each other axis.
Shape slice_counts(const Layout& places) {
  Shape by_length(places.shape.size());
  std::iota(by_length.begin(), by_length.end(), 0);
  std::ranges::stable_sort(by_length, std::greater(),
                           [&](int64_t axis) { return places.shape[axis]; });
  Shape counts = places.shape;
  Layout covered;
  for (const int64_t axis : by_length) {
    covered.shape.push_back(places.shape[axis]);
    covered.strides.push_back(places.strides[axis]);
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

Formula bitcast(Work& work, const Formula& source, const TensorType& type) {
  const DType dtype = type.dtype == DType::Bool ? DType::UInt8 : type.dtype;
  const Formula bits(Tensor{dtype, Layout::row_major(type.shape), work.packed(source).memory});
  return dtype == type.dtype ? bits : work.converted(bits, DType::Bool);
}

Formula concat(Work& work, std::span<const Formula> parts, int64_t axis, const Shape& shape) {
  const Tensor whole = work.gpu.allocate(parts.front().dtype(), shape);
  int64_t begin = 0;
  for (const Formula& part : parts) {
    work.write(part, whole.with_layout(sliced(whole.layout, axis, begin, part.shape()[axis])));
    begin += part.shape()[axis];
  }
  return Formula(whole);
}

Formula pad(Work& work, const Formula& source, const Formula& value, const Shape& low,
            const Shape& shape) {
  if (shape == source.shape()) {
    return source;
  }
  const Tensor whole = work.packed(value.broadcast_to(shape));
  Layout inside = whole.layout;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    inside = sliced(std::move(inside), axis, low[axis], source.shape()[axis]);
  }
  work.write(source, whole.with_layout(inside));
  return Formula(whole);
}

Formula fold(Work& work, Formula terms, Layout places, const Shape& shape) {
  terms = terms.widened();
  const DType dtype = terms.dtype();
  if (terms.size() == 0) {
    return constant(dtype, 0, shape);
  }
  Shape repeated;
  for (int64_t axis = 0; axis < std::ssize(places.shape); ++axis) {
    if (places.strides[axis] == 0 && places.shape[axis] > 1) {
      repeated.push_back(axis);
      places.shape[axis] = 1;
    }
  }
  if (!repeated.empty()) {
    terms = reduce(work, terms, repeated, Combine::Sum);
  }

  const Shape counts = slice_counts(places);
  if (element_count(counts) > kMostSlices) {
    const Node sum{.primitive = Primitive::Scatter, .out_of_range = OutOfRange::Drop};
    const Formula args[] = {constant(dtype, 0, {element_count(shape)}), terms,
                            Formula::positions(places)};
    return work.reshaped(scatter(work, sum, args), shape);
  }
  const Tensor totals = work.packed(constant(dtype, 0, shape));
  const Layout all_terms = Layout::row_major(terms.shape());
  for (int64_t number = 0; number < element_count(counts); ++number) {
    const Tensor target = totals.with_layout(slice_at(places, counts, number));
    const Formula slice = work.view(terms, slice_at(all_terms, counts, number));
    work.write(work.apply(Primitive::Add, dtype, {Formula(target), slice}), target);
  }
  return Formula(totals);
}

}  // namespace nanhunt::cuda
