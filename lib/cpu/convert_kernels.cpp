#include "cpu/block_loops.h"
#include "cpu/strided.h"
#include "kernels/conversions.h"

namespace nanhunt::cpu {
namespace {

struct Widen {
  template <typename T>
  auto operator()(T x) const {
    if constexpr (kIsNarrowFloat<T>) {
      return widen_float(x);
    } else {
      return static_cast<int64_t>(x);  // NOLINT(bugprone-signed-char-misuse): it is a number.
    }
  }
};

template <typename To>
struct ConvertTo {
  template <typename From>
  auto operator()(From x) const {
    if constexpr (std::is_same_v<To, bool>) {
      return Flag{x != From{}};
    } else if constexpr (ComplexNumber<From> && ComplexNumber<To>) {
      return To(x);
    } else if constexpr (ComplexNumber<From>) {
      return (*this)(x.real());
    } else if constexpr (ComplexNumber<To>) {
      return To(static_cast<typename To::value_type>(x));
    } else if constexpr (kIsNarrowFloat<To> && sizeof(From) <= sizeof(float)) {
      return narrow_float(static_cast<float>(x), To{});
    } else if constexpr (kIsNarrowFloat<To>) {
      return narrow_float(round_to_odd(static_cast<double>(x)), To{});
    } else if constexpr (std::integral<To> && RealNumber<From>) {
      return truncate_as_x86<To>(x);
    } else {
      return static_cast<To>(x);
    }
  }
};

template <typename To>
struct SaturateTo {
  template <typename From>
  To operator()(From x) const {
    return truncate_saturating<To>(std::real(x));
  }
};

template <typename From, typename To>
BlockKernel conversion(bool saturate) {
  if constexpr (InexactNumber<From> && std::integral<To> && !std::is_same_v<To, bool>) {
    return saturate ? scalar_loop<SaturateTo<To>, From> : scalar_loop<ConvertTo<To>, From>;
  } else if constexpr (ComplexNumber<To> || (kIsNarrowFloat<To> && !std::is_same_v<From, float>)) {
    return scalar_loop<ConvertTo<To>, From>;
  } else {
    return loop_for<ConvertTo<To>, From>();
  }
}

template <typename T>
NANHUNT_SIMD void select_loop(void* __restrict result, const void* __restrict first,
                              const void* __restrict second, const void* __restrict third,
                              int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const T if_true = static_cast<const T*>(second)[i];
    const T if_false = static_cast<const T*>(third)[i];
    static_cast<T*>(result)[i] = static_cast<const Flag*>(first)[i] != 0 ? if_true : if_false;
  }
}

}  // namespace

BlockKernel widen_kernel(DType dtype) {
  return visit_dtype(dtype, []<typename T>(std::type_identity<T>) -> BlockKernel {
    if constexpr (kIsNarrowFloat<T> || (std::integral<T> && sizeof(T) < sizeof(int64_t))) {
      return vector_loop<Widen, T>;
    }
    return nullptr;
  });
}

BlockKernel convert_kernel(DType from, DType to, bool saturate) {
  return visit_compute_type(from, [&]<typename From>(std::type_identity<From>) {
    return visit_dtype(
        to, [&]<typename To>(std::type_identity<To>) { return conversion<From, To>(saturate); });
  });
}

BlockKernel select_kernel(DType dtype) {
  return visit_width(info(dtype).bytes, []<typename T>(std::type_identity<T>) -> BlockKernel {
    return select_loop<T>;
  });
}

}  // namespace nanhunt::cpu
