#include "cpu/copies.h"

#include "cpu/loop_builder.h"
#include "graph/box.h"

namespace nanhunt::cpu {
namespace {

// In small planes, such as images, the border shares cache lines with the interior. So this fills a
// few whole planes with the padding value, and copies their interiors in while they are cached.
// Gives false if the tensors do not suit that.
bool pad_by_planes(Plan& plan, const TensorRef& from, const TensorRef& scalar, const Shape& low,
                   const TensorRef& to) {
  const Shape& shape = to.shape();
  const int64_t planes =
      element_count({shape.begin(), std::ranges::mismatch(shape, from.shape()).in1});
  if (from.size() == 0 || from.dtype != to.dtype || scalar.dtype != to.dtype ||
      !to.layout.is_row_major() || to.size() / planes > kTaskElements) {
    return false;
  }
  Layout inner = to.layout;
  for (size_t axis = 0; axis < low.size(); ++axis) {
    inner = sliced(inner, axis, low[axis], from.shape()[axis]);
  }
  plan.add_kernel({from, scalar}, to, [=](ThreadPool& threads, auto args, const Tensor& result) {
    const Strided source(args[0].layout, result.dtype);
    const Strided border(args[1].layout.broadcast_to(result.shape()), result.dtype);
    const Strided target(inner, result.dtype);
    const int64_t width = target.element_bytes();
    const int64_t outside = result.size() / planes;
    const int64_t inside = inner.size() / planes;
    threads.split(planes, outside, [&](int64_t begin, int64_t end) {
      std::byte* buffer = result.memory.get();
      border.read(args[1].memory.get(), 0, (end - begin) * outside,
                  buffer + (result.layout.offset + begin * outside) * width);
      const int64_t count = (end - begin) * inside;
      target.write(
          buffer, begin * inside, count,
          source.fetch(args[0].memory.get(), begin * inside, count, thread_scratch(count * width)));
    });
  });
  return true;
}

}  // namespace

void copy(Plan& plan, const TensorRef& from, const TensorRef& to) {
  LoopBuilder loop(plan, to.shape());
  loop.store(loop.convert(loop.load(from), to.dtype), to);
  loop.emit(loop.natural_order());
}

TensorRef zeros(Plan& plan, DType dtype, const Shape& shape) {
  return plan.constant(Tensor::zeros(dtype, {})).broadcast_to(shape);
}

TensorRef converted(Plan& plan, const TensorRef& ref, DType dtype) {
  if (ref.dtype == dtype) {
    return ref;
  }
  const Layout distinct = without_repeats(ref.layout);
  const TensorRef result =
      plan.temporary(dtype, dense_layout(distinct.shape, memory_order(distinct)));
  copy(plan, ref.with_layout(distinct), result);
  return result.broadcast_to(ref.shape());
}

TensorRef packed(Plan& plan, const TensorRef& ref, DType dtype) {
  if (ref.dtype == dtype && ref.layout.is_row_major()) {
    return ref.with_layout({ref.shape(), row_major_strides(ref.shape()), ref.layout.offset});
  }
  TensorRef result = plan.temporary(dtype, ref.shape());
  copy(plan, ref, result);
  return result;
}

void pad_into(Plan& plan, const TensorRef& from, const TensorRef& scalar, const Shape& low,
              const TensorRef& to) {
  if (pad_by_planes(plan, from, scalar, low, to)) {
    return;
  }
  Layout inner = to.layout;
  for (size_t axis = 0; axis < low.size(); ++axis) {
    const int64_t end = low[axis] + from.shape()[axis];
    copy(plan, scalar, to.with_layout(sliced(inner, axis, 0, low[axis])));
    copy(plan, scalar, to.with_layout(sliced(inner, axis, end, inner.shape[axis] - end)));
    inner = sliced(inner, axis, low[axis], from.shape()[axis]);
  }
  copy(plan, from, to.with_layout(inner));
}

}  // namespace nanhunt::cpu
