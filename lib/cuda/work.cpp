#include "cuda/work.h"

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

Formula join(const Node& node, DType dtype, bool flush, std::vector<Formula> args) {
  if (node.primitive == Primitive::Select) {
    return Formula::of({.kind = Step::Kind::Select}, dtype, args);
  }
  if (node.primitive == Primitive::Convert) {
    return args[0].widened().converted(dtype, flush, node.saturate);
  }
  const Step step{.kind = Step::Kind::Apply,
                  .primitive = node.primitive,
                  .dtype = args[0].dtype(),
                  .ignore_nan = node.ignore_nan,
                  .flush_denormals = flush};
  for (Formula& arg : args) {
    arg = arg.widened();
  }
  return Formula::of(step, compute_type(dtype), args).converted(dtype, false);
}

}  // namespace

Formula constant(DType dtype, double value, const Shape& shape) {
  return Formula::constant(Tensor::from_values(dtype, {}, {value}), shape);
}

Shape inverse_order(const Shape& order) {
  Shape inverse(order.size());
  for (int64_t axis = 0; axis < std::ssize(order); ++axis) {
    inverse[order[axis]] = axis;
  }
  return inverse;
}

void Work::write(const Formula& formula, const Tensor& destination, const Tensor& tally) {
  if (destination && !destination.layout.is_row_major()) {
    const Shape order = memory_order(destination.layout);
    if (!std::ranges::is_sorted(order)) {
      write(formula.reordered(order), destination.with_layout(permuted(destination.layout, order)),
            tally);
      return;
    }
  }
  MapElements job{formula.program(), formula.size(), {}, nullptr, 0, 0};
  if (destination) {
    job.destination = strided(destination);
  }
  if (tally) {
    job.tally = tally.data<Word>();
    job.sign_bit = Word{1} << (8 * info(formula.dtype()).bytes - 1);
    job.overflow = overflow_pattern(formula.dtype());
  }
  launch(gpu, job);
}

Tensor Work::packed(const Formula& formula) {
  Tensor tensor = gpu.allocate(formula.dtype(), formula.shape());
  write(formula, tensor);
  return tensor;
}

Tensor Work::stored(const Formula& formula) {
  std::optional<Tensor> tensor = formula.tensor();
  return tensor ? std::move(*tensor) : packed(formula);
}

void Work::store_if_repeated(Formula& formula, int64_t uses) {
  constexpr int kCheapSteps = 2;
  if (formula.step_count() > kCheapSteps && uses > formula.size() && uses >= kFewElements) {
    formula = Formula(packed(formula));
  }
}

Formula Work::element(const Node& node, DType dtype, std::span<Formula* const> args) {
  Shape shape;
  for (const Formula* arg : args) {
    shape = broadcast_shapes(shape, arg->shape());
  }
  while (true) {
    std::vector<Formula> aligned;
    aligned.reserve(args.size());
    for (Formula* arg : args) {
      store_if_repeated(*arg, element_count(shape));
      aligned.push_back(arg->broadcast_to(shape));
    }
    Formula result = join(node, dtype, flush_denormals, std::move(aligned));
    if (result.fits()) {
      return result;
    }
    Formula* largest = *std::ranges::max_element(args, {}, &Formula::step_count);
    *largest = Formula(packed(*largest));
  }
}

Formula Work::view(Formula& formula, const Layout& view) {
  store_if_repeated(formula, view.size());
  if (std::optional<Formula> result = formula.viewed(view)) {
    return std::move(*result);
  }
  Tensor tensor = packed(formula);
  formula = Formula(tensor);
  return Formula(tensor.with_layout(view));
}

Formula Work::apply(Primitive primitive, DType dtype, std::vector<Formula> args) {
  std::vector<Formula*> places;
  places.reserve(args.size());
  for (Formula& arg : args) {
    places.push_back(&arg);
  }
  return element({.primitive = primitive}, dtype, places);
}

Formula Work::reshaped(Formula formula, const Shape& shape) {
  return view(formula, Layout::row_major(shape));
}

Formula Work::converted(const Formula& formula, DType dtype) const {
  return formula.widened().converted(dtype, flush_denormals);
}

}  // namespace nanhunt::cuda
