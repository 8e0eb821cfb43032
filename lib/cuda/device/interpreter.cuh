// Runs a Program. What is rare is kept out of line, so that it is compiled once and not for each
// lane of each kernel.
#pragma once

#include "cuda/device/words.cuh"
#include "kernels/conversions.h"

namespace nanhunt::cuda {

template <typename Narrow>
__device__ Word widened(Word word) {
  Narrow narrow{};
  narrow.bits = static_cast<decltype(narrow.bits)>(word);
  return to_word(widen_float(narrow));
}

__device__ inline Word widen(DType dtype, Word word) {
  switch (dtype) {
    case DType::Float16:
      return widened<Float16>(word);
    case DType::BFloat16:
      return widened<BFloat16>(word);
    case DType::Float8E4M3:
      return widened<Float8E4M3>(word);
    case DType::Float8E5M2:
      return widened<Float8E5M2>(word);
    case DType::Int8:
      return to_word(int64_t{from_word<int8_t>(word)});
    case DType::Int16:
      return to_word(int64_t{from_word<int16_t>(word)});
    default:
      return to_word(int64_t{from_word<int32_t>(word)});
  }
}

__device__ inline Word narrow(DType target, float value) {
  switch (target) {
    case DType::Float16:
      return narrow_float(value, Float16{});
    case DType::BFloat16:
      return narrow_float(value, BFloat16{});
    case DType::Float8E4M3:
      return narrow_float(value, Float8E4M3{});
    default:
      return narrow_float(value, Float8E5M2{});
  }
}

template <typename To, typename From>
__device__ Word to_integer(From value, bool saturate) {
  if constexpr (RealNumber<From>) {
    return to_word(saturate ? truncate_saturating<To>(value) : truncate_as_x86<To>(value));
  } else {
    return to_word(static_cast<To>(value));
  }
}

template <typename From>
__device__ Word convert_value(From value, DType target, bool saturate, bool flush) {
  switch (target) {
    case DType::Float64:
      return to_word(static_cast<double>(value), flush);
    case DType::Float32:
      return to_word(static_cast<float>(value), flush);
    case DType::Bool:
      return value != 0 ? 1 : 0;
    case DType::Int8:
      return to_integer<int8_t>(value, saturate);
    case DType::Int16:
      return to_integer<int16_t>(value, saturate);
    case DType::Int32:
      return to_integer<int32_t>(value, saturate);
    case DType::Int64:
      return to_integer<int64_t>(value, saturate);
    case DType::UInt8:
      return to_integer<uint8_t>(value, saturate);
    case DType::UInt16:
      return to_integer<uint16_t>(value, saturate);
    case DType::UInt32:
      return to_integer<uint32_t>(value, saturate);
    case DType::UInt64:
      return to_integer<uint64_t>(value, saturate);
    default:
      return narrow(target, flushed(round_to_odd(static_cast<double>(value)), flush));
  }
}

NANHUNT_OUT_OF_LINE __device__ inline Word convert_any(DType dtype, DType target, bool saturate,
                                                       bool flush, Word word) {
  if (dtype == DType::Float32 || dtype == DType::Float64) {
    const double value =
        dtype == DType::Float32 ? from_word<float>(word, flush) : from_word<double>(word, flush);
    return convert_value(value, target, saturate, flush);
  }
  return dtype == DType::Int64 ? convert_value(from_word<int64_t>(word), target, saturate, flush)
                               : convert_value(from_word<uint64_t>(word), target, saturate, flush);
}

__device__ inline Word convert(const Instruction& instruction, Word word) {
  const bool to_16_bits =
      instruction.target == DType::Float16 || instruction.target == DType::BFloat16;
  if (instruction.dtype == DType::Float32 && to_16_bits) {
    return narrow(instruction.target, from_word<float>(word, instruction.flush_denormals));
  }
  return convert_any(instruction.dtype, instruction.target, instruction.saturate,
                     instruction.flush_denormals, word);
}

__device__ inline float next_in(DType dtype, float from, float toward) {
  switch (dtype) {
    case DType::Float16:
      return next_narrow<Float16>(from, toward);
    case DType::BFloat16:
      return next_narrow<BFloat16>(from, toward);
    case DType::Float8E4M3:
      return next_narrow<Float8E4M3>(from, toward);
    default:
      return next_narrow<Float8E5M2>(from, toward);
  }
}

NANHUNT_OUT_OF_LINE __device__ inline Word apply_any(Primitive primitive, DType dtype,
                                                     bool ignore_nan, bool flush, Word x, Word y) {
  const DType wide = compute_type(dtype);
  if (primitive == Primitive::Nextafter && dtype != wide) {
    return to_word(next_in(dtype, from_word<float>(x, flush), from_word<float>(y, flush)));
  }
  return visit_functor(primitive, ignore_nan, CallFunctor{wide, x, y, flush});
}

__device__ inline Word apply(const Instruction& instruction, Word x, Word y) {
  if (compute_type(instruction.dtype) == DType::Float32) {
    switch (instruction.primitive) {
      case Primitive::Add:
        return call_in<float>(functors::Add{}, x, y, instruction.flush_denormals);
      case Primitive::Sub:
        return call_in<float>(functors::Sub{}, x, y, instruction.flush_denormals);
      case Primitive::Mul:
        return call_in<float>(functors::Mul{}, x, y, instruction.flush_denormals);
      default:
        break;
    }
  }
  return apply_any(instruction.primitive, instruction.dtype, instruction.ignore_nan,
                   instruction.flush_denormals, x, y);
}

struct Lanes {
  Word words[kLanes];
};

template <typename Compute>
__device__ Lanes each_lane(Compute compute) {
  Lanes lanes;
  NANHUNT_UNROLL(4)
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes.words[lane] = compute(lane);
  }
  return lanes;
}

// The elements at `first` and at the positions `gap` apart after it. A lane whose position is not
// below `end` repeats the first element.
__device__ inline Lanes run_program(const Program& program, int64_t first, int64_t gap,
                                    int64_t end) {
  const auto position = [&](int lane) {
    return first + lane * gap < end ? first + lane * gap : first;
  };
  Lanes registers[kMaxInstructions];
  Lanes last{};
  for (int number = 0; number < program.instruction_count; ++number) {
    const Instruction instruction = program.instructions[number];
    const auto arg = [&](int index, int lane) {
      return registers[instruction.args[index]].words[lane];
    };
    switch (instruction.kind) {
      case Instruction::Kind::Load:
        last = each_lane(
            [&](int lane) { return load(program.sources[instruction.args[0]], position(lane)); });
        break;
      case Instruction::Kind::Position:
        last = each_lane([&](int lane) {
          return to_word(program.sources[instruction.args[0]].locate(position(lane)));
        });
        break;
      case Instruction::Kind::Constant:
        last = each_lane([&](int /*lane*/) { return instruction.constant; });
        break;
      case Instruction::Kind::Widen:
        last = each_lane([&](int lane) { return widen(instruction.dtype, arg(0, lane)); });
        break;
      case Instruction::Kind::Apply:
        last = each_lane([&](int lane) { return apply(instruction, arg(0, lane), arg(1, lane)); });
        break;
      case Instruction::Kind::Convert:
        last = each_lane([&](int lane) { return convert(instruction, arg(0, lane)); });
        break;
      case Instruction::Kind::Select:
        last = each_lane([&](int lane) { return arg(0, lane) != 0 ? arg(1, lane) : arg(2, lane); });
        break;
    }
    registers[instruction.result] = last;
  }
  return last;
}

}  // namespace nanhunt::cuda
