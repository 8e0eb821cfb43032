#include "cpu/call.h"

#include <stdexcept>

#include "cpu/loop_builder.h"
#include "graph/box.h"
#include "kernels/attributes.h"

namespace nanhunt::cpu {
namespace {

// The borders of small planes, such as images, share their cache lines with the inside. So a few
// planes at a time are filled whole, and then get their inside while they are in the cache.
bool pad_by_planes(Plan& plan, const Place& from, const Place& scalar, const Shape& low,
                   const Place& to) {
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

Place Call::result() const {
  return home ? *home : plan.temporary(type.dtype, type.shape);
}

Place Call::packed_result(DType dtype) const {
  if (home && home->dtype == dtype && home->layout.is_row_major()) {
    return *home;
  }
  return plan.temporary(dtype, type.shape);
}

Place plan_call(const Call& call) {
  switch (call.node.primitive) {
    case Primitive::Constant:
      return call.plan.constant(scalar_value(call.node, call.type.dtype))
          .broadcast_to(call.type.shape);
    case Primitive::Iota:
      return plan_iota(call);
    case Primitive::View:
      return plan_view(call);
    case Primitive::Fold:
      return plan_fold(call);
    case Primitive::Bitcast:
      return plan_bitcast(call);
    case Primitive::Concat:
      return plan_concat(call);
    case Primitive::Pad:
      return plan_pad(call);
    case Primitive::Gather:
      return plan_gather(call);
    case Primitive::Scatter:
      return plan_scatter(call);
    case Primitive::Nonzero:
      return plan_nonzero(call);
    case Primitive::ArgReduce:
      return plan_arg_reduce(call);
    case Primitive::Scan:
      return plan_scan(call);
    case Primitive::Argsort:
      return plan_argsort(call);
    case Primitive::Dot:
      return plan_dot(call);
    case Primitive::Conv:
      return plan_conv(call);
    case Primitive::ConvInputGrad:
      return plan_conv_input_grad(call);
    case Primitive::ConvWeightGrad:
      return plan_conv_weight_grad(call);
    case Primitive::Cholesky:
    case Primitive::TriangularSolve:
    case Primitive::Lu:
    case Primitive::Qr:
    case Primitive::Eigh:
    case Primitive::Svd:
      return plan_matrix(call);
    case Primitive::CtcLoss:
    case Primitive::CtcLossGrad:
      return plan_ctc(call);
    case Primitive::Fft:
      return plan_fft(call);
    case Primitive::Check:
      return plan_check(call);
    default:
      throw std::logic_error("the primitive has no CPU kernel");
  }
}

void copy(Plan& plan, const Place& from, const Place& to) {
  LoopBuilder loop(plan, to.shape());
  loop.store(loop.convert(loop.load(from), to.dtype), to);
  loop.emit(loop.natural_order());
}

Place zeros(Plan& plan, DType dtype, const Shape& shape) {
  return plan.constant(Tensor::zeros(dtype, {})).broadcast_to(shape);
}

Place converted(Plan& plan, const Place& place, DType dtype) {
  if (place.dtype == dtype) {
    return place;
  }
  const Layout distinct = without_repeats(place.layout);
  const Place result = plan.temporary(dtype, dense_layout(distinct.shape, memory_order(distinct)));
  copy(plan, place.with_layout(distinct), result);
  return result.broadcast_to(place.shape());
}

Place packed(Plan& plan, const Place& place, DType dtype) {
  if (place.dtype == dtype && place.layout.is_row_major()) {
    return place.with_layout(
        {place.shape(), row_major_strides(place.shape()), place.layout.offset});
  }
  Place result = plan.temporary(dtype, place.shape());
  copy(plan, place, result);
  return result;
}

void pad_into(Plan& plan, const Place& from, const Place& scalar, const Shape& low,
              const Place& to) {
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
