#include "cuda/formula.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace nanhunt::cuda {
namespace {

using Kind = Step::Kind;

// Enough to widen a formula and convert it, twice.
constexpr int kSpareSteps = 4;

bool reads_source(const Step& step) {
  return step.kind == Kind::Load || step.kind == Kind::Position;
}

// How many of its `args` number steps. A functor of one argument is given it twice.
int arg_count(const Step& step) {
  switch (step.kind) {
    case Kind::Widen:
    case Kind::Convert:
      return 1;
    case Kind::Apply:
      return 2;
    case Kind::Select:
      return 3;
    default:
      return 0;
  }
}

}  // namespace

Word bits_of(const Tensor& scalar) {
  static_assert(std::endian::native == std::endian::little);
  Word word = 0;
  std::memcpy(&word, scalar.memory.get(), info(scalar.dtype).bytes);
  return word;
}

Formula::Formula(const Tensor& tensor)
    : type_(tensor.type()), steps_{{.kind = Kind::Load}}, sources_{tensor} {}

Formula Formula::constant(const Tensor& scalar, const Shape& shape) {
  Formula result;
  result.type_ = {scalar.dtype, shape};
  result.steps_ = {{.kind = Kind::Constant, .constant = bits_of(scalar)}};
  return result;
}

Formula Formula::positions(const Layout& layout) {
  Formula result(Tensor{DType::Int64, layout, nullptr});
  result.steps_[0].kind = Kind::Position;
  return result;
}

Formula Formula::of(Step step, DType dtype, std::span<const Formula> args) {
  Formula result;
  result.type_ = {dtype, args.front().shape()};
  for (size_t i = 0; i < args.size(); ++i) {
    std::fill(step.args + i, step.args + arg_count(step), result.add_all(args[i]));
  }
  result.steps_.push_back(step);
  return result;
}

uint8_t Formula::add_step(const Step& step) {
  const auto number = std::ranges::find(steps_, step) - steps_.begin();
  if (number == std::ssize(steps_)) {
    steps_.push_back(step);
  }
  return static_cast<uint8_t>(number);
}

uint8_t Formula::add_source(const Tensor& source) {
  const auto is_same = [&](const Tensor& other) {
    return other.memory == source.memory && other.dtype == source.dtype &&
           other.layout == source.layout;
  };
  const auto number = std::ranges::find_if(sources_, is_same) - sources_.begin();
  if (number == std::ssize(sources_)) {
    sources_.push_back(source);
  }
  return static_cast<uint8_t>(number);
}

uint8_t Formula::add_all(const Formula& other) {
  std::vector<uint8_t> numbers;
  numbers.reserve(other.steps_.size());
  for (Step step : other.steps_) {
    if (reads_source(step)) {
      step.args[0] = add_source(other.sources_[step.args[0]]);
    }
    for (int i = 0; i < arg_count(step); ++i) {
      step.args[i] = numbers[step.args[i]];
    }
    numbers.push_back(add_step(step));
  }
  return numbers.back();
}

Formula Formula::followed_by(Step step, DType dtype) const {
  Formula result = *this;
  result.type_.dtype = dtype;
  step.args[0] = static_cast<uint8_t>(steps_.size() - 1);
  result.steps_.push_back(step);
  return result;
}

bool Formula::fits() const {
  return step_count() <= kMaxSteps - kSpareSteps && sources_.size() <= kMaxSources;
}

std::optional<Tensor> Formula::tensor() const {
  if (steps_.size() != 1 || steps_[0].kind != Kind::Load ||
      info(sources_[0].dtype).bytes != info(dtype()).bytes) {
    return std::nullopt;
  }
  return Tensor{dtype(), sources_[0].layout, sources_[0].memory};
}

std::optional<Formula> Formula::before_widening() const {
  const Step& last = steps_.back();
  if (last.kind != Kind::Widen || compute_type(last.dtype) != dtype()) {
    return std::nullopt;
  }
  Formula result = reinterpreted(last.dtype);
  result.steps_.pop_back();
  return result;
}

Formula Formula::widened() const {
  const DType wide = compute_type(dtype());
  if (is_narrow_float(dtype()) || (is_signed_integer(dtype()) && dtype() != wide)) {
    return followed_by({.kind = Kind::Widen, .dtype = dtype()}, wide);
  }
  return reinterpreted(wide);
}

Formula Formula::converted(DType target, bool flush_denormals, bool saturate) const {
  if (target == dtype() && !(flush_denormals && is_float(target))) {
    return *this;
  }
  return followed_by({.kind = Kind::Convert,
                      .dtype = dtype(),
                      .target = target,
                      .saturate = saturate,
                      .flush_denormals = flush_denormals},
                     target);
}

Formula Formula::reinterpreted(DType target) const {
  Formula result = *this;
  result.type_.dtype = target;
  return result;
}

Formula Formula::broadcast_to(const Shape& shape) const {
  Formula result = *this;
  if (shape != type_.shape) {
    result.type_.shape = shape;
    for (Tensor& source : result.sources_) {
      source.layout = source.layout.broadcast_to(shape);
    }
  }
  return result;
}

Formula Formula::reordered(const Shape& order) const {
  Formula result = *this;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    result.type_.shape[axis] = type_.shape[order[axis]];
  }
  for (Tensor& source : result.sources_) {
    source.layout = permuted(source.layout, order);
  }
  return result;
}

std::optional<Formula> Formula::viewed(const Layout& view) const {
  Formula result = *this;
  result.type_.shape = view.shape;
  for (Tensor& source : result.sources_) {
    std::optional<Layout> composed = source.layout.compose(view);
    if (!composed) {
      return std::nullopt;
    }
    source.layout = std::move(*composed);
  }
  return result;
}

Program Formula::program() const {
  if (step_count() > kMaxSteps || sources_.size() > kMaxSources) {
    throw std::logic_error("a formula is too large to run");
  }
  Program program{};
  program.step_count = step_count();
  std::ranges::transform(sources_, program.sources, strided);

  std::array<int, kMaxSteps> last_use{};
  for (int number = 0; number < step_count(); ++number) {
    for (int i = 0; i < arg_count(steps_[number]); ++i) {
      last_use[steps_[number].args[i]] = number;
    }
  }
  // Registers are in a thread's local memory, so the fewer are used, the more stay in the cache.
  std::array<int, kMaxSteps> busy_until{};
  for (int number = 0; number < step_count(); ++number) {
    Step& step = program.steps[number] = steps_[number];
    for (int i = 0; i < arg_count(step); ++i) {
      step.args[i] = program.steps[step.args[i]].result;
    }
    while (busy_until[step.result] > number) {
      ++step.result;
    }
    busy_until[step.result] = last_use[number];
  }
  return program;
}

}  // namespace nanhunt::cuda
