// Arithmetic on elements that are held as bits and whose type is known only at run time.
#pragma once

#include <cfloat>

#include "cuda/device/threads.cuh"
#include "kernels/functor_table.h"

namespace nanhunt::cuda {

template <typename T>
NANHUNT_HD T flushed(T value, bool flush) {
  if constexpr (RealNumber<T>) {
    constexpr T kSmallestNormal = sizeof(T) == sizeof(float) ? FLT_MIN : DBL_MIN;
    return flush && std::fabs(value) < kSmallestNormal ? std::copysign(T{0}, value) : value;
  } else {
    return value;
  }
}

template <typename T>
NANHUNT_HD T from_word(Word word, bool flush = false) {
  if constexpr (std::same_as<T, float>) {
    return flushed(std::bit_cast<float>(static_cast<uint32_t>(word)), flush);
  } else if constexpr (std::same_as<T, double>) {
    return flushed(std::bit_cast<double>(word), flush);
  } else {
    return static_cast<T>(word);
  }
}

template <typename T>
NANHUNT_HD Word to_word(T value, bool flush = false) {
  if constexpr (std::same_as<T, float>) {
    return std::bit_cast<uint32_t>(flushed(value, flush));
  } else if constexpr (std::same_as<T, double>) {
    return std::bit_cast<Word>(flushed(value, flush));
  } else {
    return static_cast<std::make_unsigned_t<T>>(value);
  }
}

// The host sends no functor a type that it is not defined on.
template <typename T, typename Functor>
NANHUNT_HD Word call_in(Functor functor, Word x, Word y, bool flush) {
  if constexpr (std::invocable<Functor, T>) {
    return to_word(functor(from_word<T>(x, flush)), flush);
  } else if constexpr (std::invocable<Functor, T, T>) {
    return to_word(functor(from_word<T>(x, flush), from_word<T>(y, flush)), flush);
  } else {
    return 0;
  }
}

struct CallFunctor {
  DType dtype;  // A compute type.
  Word x;
  Word y;
  bool flush;

  template <typename Functor>
  NANHUNT_HD Word operator()(Functor functor) const {
    switch (dtype) {
      case DType::Float32:
        return call_in<float>(functor, x, y, flush);
      case DType::Float64:
        return call_in<double>(functor, x, y, flush);
      case DType::Int64:
        return call_in<int64_t>(functor, x, y, flush);
      case DType::UInt64:
        return call_in<uint64_t>(functor, x, y, flush);
      default:
        return call_in<Flag>(functor, x, y, flush);
    }
  }

  // Complex numbers stay on the host.
  NANHUNT_HD Word operator()(functors::Complex /*functor*/) const { return 0; }
};

NANHUNT_OUT_OF_LINE __device__ inline Word combine_any(Combiner how, Word x, Word y) {
  return visit_combiner(how.combine, how.ignore_nan,
                        CallFunctor{how.dtype, x, y, how.flush_denormals});
}

__device__ inline Word combine(Combiner how, Word x, Word y) {
  if (how.combine == Combine::Sum && how.dtype == DType::Float32) {
    return call_in<float>(functors::Add{}, x, y, how.flush_denormals);
  }
  return combine_any(how, x, y);
}

}  // namespace nanhunt::cuda
