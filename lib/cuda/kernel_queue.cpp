#include "cuda/kernel_queue.h"

#include <algorithm>
#include <numeric>

namespace nanhunt::cuda {
namespace {

// Below this many elements, another launch costs more than computing a value again.
constexpr int64_t kFewElements = 2048;

Word overflow_pattern(DType dtype) {
  return visit_dtype(dtype, []<typename T>(std::type_identity<T>) -> Word {
    if constexpr (kIsNarrowFloat<T>) {
      return T::kOverflow;
    } else {
      return std::is_same_v<T, float> ? 0x7f800000 : 0x7ff0000000000000;
    }
  });
}

LazyTensor join(const Node& node, DType dtype, bool flush, std::vector<LazyTensor> args) {
  if (node.primitive == Primitive::Select) {
    return LazyTensor::of({.kind = Instruction::Kind::Select}, dtype, args);
  }
  if (node.primitive == Primitive::Convert) {
    return args[0].widened().converted(dtype, flush, node.saturate);
  }
  const Instruction instruction{.kind = Instruction::Kind::Apply,
                                .primitive = node.primitive,
                                .dtype = args[0].dtype(),
                                .ignore_nan = node.ignore_nan,
                                .flush_denormals = flush};
  for (LazyTensor& arg : args) {
    arg = arg.widened();
  }
  return LazyTensor::of(instruction, compute_type(dtype), args).converted(dtype, false);
}

}  // namespace

LazyTensor constant(DType dtype, double value, const Shape& shape) {
  return LazyTensor::constant(Tensor::from_values(dtype, {}, {value}), shape);
}

Shape inverse_order(const Shape& order) {
  Shape inverse(order.size());
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) {
    inverse[order[axis]] = axis;
  }
  return inverse;
}

void KernelQueue::write(const LazyTensor& lazy, const Tensor& destination, const Tensor& tally) {
  if (destination && !destination.layout.is_row_major()) {
    const Shape order = memory_order(destination.layout);
    if (!std::ranges::is_sorted(order)) {
      write(lazy.permuted_axes(order), destination.with_layout(permuted(destination.layout, order)),
            tally);
      return;
    }
  }
  MapElements job{lazy.program(), lazy.size(), {}, nullptr, 0, 0};
  if (destination) {
    job.destination = device_view(destination);
  }
  if (tally) {
    job.tally = tally.data<Word>();
    job.sign_bit = Word{1} << (8 * info(lazy.dtype()).bytes - 1);
    job.overflow = overflow_pattern(lazy.dtype());
  }
  launch(gpu, job);
}

Tensor KernelQueue::packed(const LazyTensor& lazy) {
  Tensor tensor = gpu.allocate(lazy.dtype(), lazy.shape());
  write(lazy, tensor);
  return tensor;
}

Tensor KernelQueue::stored(const LazyTensor& lazy) {
  std::optional<Tensor> tensor = lazy.tensor();
  return tensor ? std::move(*tensor) : packed(lazy);
}

void KernelQueue::store_if_repeated(LazyTensor& lazy, int64_t uses) {
  constexpr int kCheapInstructions = 2;
  if (lazy.instruction_count() > kCheapInstructions && uses > lazy.size() && uses >= kFewElements) {
    lazy = LazyTensor(packed(lazy));
  }
}

LazyTensor KernelQueue::element(const Node& node, DType dtype, std::span<LazyTensor* const> args) {
  Shape shape;
  for (const LazyTensor* arg : args) {
    shape = broadcast_shapes(shape, arg->shape());
  }
  while (true) {
    std::vector<LazyTensor> aligned;
    aligned.reserve(args.size());
    for (LazyTensor* arg : args) {
      store_if_repeated(*arg, element_count(shape));
      aligned.push_back(arg->broadcast_to(shape));
    }
    LazyTensor result = join(node, dtype, flush_denormals, std::move(aligned));
    if (result.fits()) {
      return result;
    }
    LazyTensor* largest = *std::ranges::max_element(args, {}, &LazyTensor::instruction_count);
    *largest = LazyTensor(packed(*largest));
  }
}

LazyTensor KernelQueue::view(LazyTensor& lazy, const Layout& view) {
  store_if_repeated(lazy, view.size());
  if (std::optional<LazyTensor> result = lazy.viewed(view)) {
    return std::move(*result);
  }
  Tensor tensor = packed(lazy);
  lazy = LazyTensor(tensor);
  return LazyTensor(tensor.with_layout(view));
}

LazyTensor KernelQueue::apply(Primitive primitive, DType dtype, std::vector<LazyTensor> args) {
  std::vector<LazyTensor*> pointers;
  pointers.reserve(args.size());
  for (LazyTensor& arg : args) {
    pointers.push_back(&arg);
  }
  return element({.primitive = primitive}, dtype, pointers);
}

LazyTensor KernelQueue::reshaped(LazyTensor lazy, const Shape& shape) {
  return view(lazy, Layout::row_major(shape));
}

LazyTensor KernelQueue::converted(const LazyTensor& lazy, DType dtype) const {
  return lazy.widened().converted(dtype, flush_denormals);
}

}  // namespace nanhunt::cuda
