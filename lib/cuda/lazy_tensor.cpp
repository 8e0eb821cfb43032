#include "cuda/lazy_tensor.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace nanhunt::cuda {
namespace {

using Kind = Instruction::Kind;

// Enough to widen and convert a value twice.
constexpr int kSpareInstructions = 4;

bool reads_source(const Instruction& instruction) {
  return instruction.kind == Kind::Load || instruction.kind == Kind::Position;
}

// How many of its `args` refer to instructions. A unary functor is given its argument twice.
int arg_count(const Instruction& instruction) {
  switch (instruction.kind) {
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

LazyTensor::LazyTensor(const Tensor& tensor)
    : type_(tensor.type()), instructions_{{.kind = Kind::Load}}, sources_{tensor} {}

LazyTensor LazyTensor::constant(const Tensor& scalar, const Shape& shape) {
  LazyTensor result;
  result.type_ = {scalar.dtype, shape};
  result.instructions_ = {{.kind = Kind::Constant, .constant = bits_of(scalar)}};
  return result;
}

LazyTensor LazyTensor::positions(const Layout& layout) {
  LazyTensor result(Tensor{DType::Int64, layout, nullptr});
  result.instructions_[0].kind = Kind::Position;
  return result;
}

LazyTensor LazyTensor::of(Instruction instruction, DType dtype, std::span<const LazyTensor> args) {
  LazyTensor result;
  result.type_ = {dtype, args.front().shape()};
  for (size_t i = 0; i < args.size(); ++i) {
    std::fill(instruction.args + i, instruction.args + arg_count(instruction),
              result.add_all(args[i]));
  }
  result.instructions_.push_back(instruction);
  return result;
}

uint8_t LazyTensor::add_instruction(const Instruction& instruction) {
  const auto number = std::ranges::find(instructions_, instruction) - instructions_.begin();
  if (number == std::ssize(instructions_)) {
    instructions_.push_back(instruction);
  }
  return static_cast<uint8_t>(number);
}

uint8_t LazyTensor::add_source(const Tensor& source) {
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

uint8_t LazyTensor::add_all(const LazyTensor& other) {
  std::vector<uint8_t> numbers;
  numbers.reserve(other.instructions_.size());
  for (Instruction instruction : other.instructions_) {
    if (reads_source(instruction)) {
      instruction.args[0] = add_source(other.sources_[instruction.args[0]]);
    }
    for (int i = 0; i < arg_count(instruction); ++i) {
      instruction.args[i] = numbers[instruction.args[i]];
    }
    numbers.push_back(add_instruction(instruction));
  }
  return numbers.back();
}

LazyTensor LazyTensor::followed_by(Instruction instruction, DType dtype) const {
  LazyTensor result = *this;
  result.type_.dtype = dtype;
  instruction.args[0] = static_cast<uint8_t>(instructions_.size() - 1);
  result.instructions_.push_back(instruction);
  return result;
}

bool LazyTensor::fits() const {
  return instruction_count() <= kMaxInstructions - kSpareInstructions &&
         sources_.size() <= kMaxSources;
}

std::optional<Tensor> LazyTensor::tensor() const {
  if (instructions_.size() != 1 || instructions_[0].kind != Kind::Load ||
      info(sources_[0].dtype).bytes != info(dtype()).bytes) {
    return std::nullopt;
  }
  return Tensor{dtype(), sources_[0].layout, sources_[0].memory};
}

std::optional<LazyTensor> LazyTensor::before_widening() const {
  const Instruction& last = instructions_.back();
  if (last.kind != Kind::Widen || compute_type(last.dtype) != dtype()) {
    return std::nullopt;
  }
  LazyTensor result = reinterpreted(last.dtype);
  result.instructions_.pop_back();
  return result;
}

LazyTensor LazyTensor::widened() const {
  const DType wide = compute_type(dtype());
  if (is_narrow_float(dtype()) || (is_signed_integer(dtype()) && dtype() != wide)) {
    return followed_by({.kind = Kind::Widen, .dtype = dtype()}, wide);
  }
  return reinterpreted(wide);
}

LazyTensor LazyTensor::converted(DType target, bool flush_denormals, bool saturate) const {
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

LazyTensor LazyTensor::reinterpreted(DType target) const {
  LazyTensor result = *this;
  result.type_.dtype = target;
  return result;
}

LazyTensor LazyTensor::broadcast_to(const Shape& shape) const {
  LazyTensor result = *this;
  if (shape != type_.shape) {
    result.type_.shape = shape;
    for (Tensor& source : result.sources_) {
      source.layout = source.layout.broadcast_to(shape);
    }
  }
  return result;
}

LazyTensor LazyTensor::permuted_axes(const Shape& order) const {
  LazyTensor result = *this;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    result.type_.shape[axis] = type_.shape[order[axis]];
  }
  for (Tensor& source : result.sources_) {
    source.layout = permuted(source.layout, order);
  }
  return result;
}

std::optional<LazyTensor> LazyTensor::viewed(const Layout& view) const {
  LazyTensor result = *this;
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

Program LazyTensor::program() const {
  if (instruction_count() > kMaxInstructions || sources_.size() > kMaxSources) {
    throw std::logic_error("a lazy tensor is too large to run");
  }
  Program program{};
  program.instruction_count = instruction_count();
  std::ranges::transform(sources_, program.sources, device_view);

  std::array<int, kMaxInstructions> last_use{};
  for (int number = 0; number < instruction_count(); ++number) {
    for (int i = 0; i < arg_count(instructions_[number]); ++i) {
      last_use[instructions_[number].args[i]] = number;
    }
  }
  // Registers are in a thread's local memory, so the fewer are used, the more stay in the cache.
  std::array<int, kMaxInstructions> busy_until{};
  for (int number = 0; number < instruction_count(); ++number) {
    Instruction& instruction = program.instructions[number] = instructions_[number];
    for (int i = 0; i < arg_count(instruction); ++i) {
      instruction.args[i] = program.instructions[instruction.args[i]].result;
    }
    while (busy_until[instruction.result] > number) {
      ++instruction.result;
    }
    busy_until[instruction.result] = last_use[number];
  }
  return program;
}

}  // namespace nanhunt::cuda
