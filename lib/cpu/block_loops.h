// The generic loops from which block kernels are made.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cpu/block_kernels.h"
#include "tensor/simd.h"

namespace nanhunt::cpu {

template <typename Functor, typename T>
inline constexpr bool kIsUnary = std::is_invocable_v<Functor, T>;
template <typename Functor, typename T>
inline constexpr bool kIsBinary = std::is_invocable_v<Functor, T, T>;

// A unary functor ignores `y`.
template <typename Functor, typename T>
auto call_functor(const T* x, const T* y, int64_t i) {
  if constexpr (kIsUnary<Functor, T>) {
    return Functor{}(x[i]);
  } else {
    return Functor{}(x[i], y[i]);
  }
}

template <typename Functor, typename T>
void scalar_loop(void* __restrict result, const void* __restrict first,
                 const void* __restrict second, const void* /*third*/, int64_t count) {
  const auto* x = static_cast<const T*>(first);
  const auto* y = static_cast<const T*>(second);
  auto* out = static_cast<decltype(call_functor<Functor>(x, y, 0))*>(result);
  for (int64_t i = 0; i < count; ++i) {
    out[i] = call_functor<Functor>(x, y, i);
  }
}

template <typename Functor, typename T>
NANHUNT_SIMD void vector_loop(void* __restrict result, const void* __restrict first,
                              const void* __restrict second, const void* third, int64_t count) {
  scalar_loop<Functor, T>(result, first, second, third, count);
}

// Vector versions cost compile time, so rare types go without.
template <typename Functor, typename T>
BlockKernel loop_for() {
  if constexpr (ComplexNumber<T> || std::is_same_v<T, uint64_t>) {
    return scalar_loop<Functor, T>;
  } else {
    return vector_loop<Functor, T>;
  }
}

}  // namespace nanhunt::cpu
