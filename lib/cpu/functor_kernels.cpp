#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

// glibc announces its vector functions only under -ffast-math, which would break NaN and Inf.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && !defined(NANHUNT_PORTABLE)
#define NANHUNT_LIBMVEC extern "C" __attribute__((simd("notinbranch"), const))
#define NANHUNT_LIBMVEC_1(name)                  \
  NANHUNT_LIBMVEC float name##f(float) noexcept; \
  NANHUNT_LIBMVEC double name(double) noexcept
#define NANHUNT_LIBMVEC_2(name)                         \
  NANHUNT_LIBMVEC float name##f(float, float) noexcept; \
  NANHUNT_LIBMVEC double name(double, double) noexcept
NANHUNT_LIBMVEC_1(exp);
NANHUNT_LIBMVEC_1(log);
NANHUNT_LIBMVEC_1(sin);
NANHUNT_LIBMVEC_1(cos);
NANHUNT_LIBMVEC_2(pow);
#if __GLIBC_PREREQ(2, 35)
NANHUNT_LIBMVEC_1(expm1);
NANHUNT_LIBMVEC_1(log1p);
NANHUNT_LIBMVEC_1(tanh);
NANHUNT_LIBMVEC_1(erf);
NANHUNT_LIBMVEC_1(erfc);
#endif
#endif

#include "cpu/block_loops.h"
#include "kernels/conversions.h"
#include "kernels/functor_table.h"

namespace nanhunt::cpu {
namespace {

using namespace functors;

template <typename T, typename... Others>
constexpr bool kIsOneOf = (std::is_same_v<T, Others> || ...);

// These two lists only save time. A functor that is in neither may call libmvec, so it gets
// `padded_loop`, which is right for any functor.
template <typename Functor>
constexpr bool kIsPlainArithmetic =
    kIsOneOf<Functor, Neg, Abs, Sign, Floor, Ceil, Trunc, Round, Sqrt, Rsqrt, Add, Sub, Mul, Div,
             Max, Min, MaxIgnoringNan, MinIgnoringNan>;

template <typename Functor>
constexpr bool kStaysScalar =
    kIsOneOf<Functor, Sinh, Cosh, Cbrt, Asinh, Tan, Asin, Acos, Acosh, Atanh, Erfinv, Atan, Lgamma,
             Digamma, Atan2, Nextafter, Hypot, Rem, Complex, LogAddExp>;

template <typename Functor, typename T>
using ResultOf = decltype(call_functor<Functor, T>(nullptr, nullptr, 0));

// libmvec falls back to slow scalar code for NaN and where exp underflows, as it does for half of a
// causally masked attention. So those lanes are masked to 0, and patched afterwards.
struct MaskedExp {
  float operator()(float x) const {
    constexpr float kAlwaysZero = -104;
    const uint32_t keep = x >= kAlwaysZero ? UINT32_MAX : 0;
    const auto masked = [&](float y) {
      return std::bit_cast<float>(std::bit_cast<uint32_t>(y) & keep);
    };
    const uint32_t nan = std::bit_cast<uint32_t>(x) & (is_nan(x) ? UINT32_MAX : 0);
    return std::bit_cast<float>(std::bit_cast<uint32_t>(masked(Exp{}(masked(x)))) | nan);
  }
};

template <typename Narrow>
struct NextNarrow {
  float operator()(float from, float toward) const { return next_narrow<Narrow>(from, toward); }
};

struct Flush {
  template <RealNumber T>
  T operator()(T x) const {
    return std::fabs(x) < std::numeric_limits<T>::min() ? std::copysign(T{0}, x) : x;
  }
};

constexpr int64_t kPaddedLength = 64;

template <typename Functor, typename T>
NANHUNT_SIMD void whole_chunks(T* __restrict out, const T* __restrict x, const T* __restrict y,
                               int64_t chunks) {
  for (int64_t start = 0; start < chunks * kPaddedLength; start += kPaddedLength) {
    for (int64_t i = 0; i < kPaddedLength; ++i) {
      out[start + i] = call_functor<Functor>(x + start, y + start, i);
    }
  }
}

// Vector and scalar maths differ in the last bits. Padding the tail keeps an element's result
// independent of where in a block it lies.
template <typename Functor, typename T>
void padded_loop(void* result, const void* first, const void* second, const void* /*third*/,
                 int64_t count) {
  auto* out = static_cast<T*>(result);
  const auto* x = static_cast<const T*>(first);
  const auto* y = static_cast<const T*>(kIsUnary<Functor, T> ? first : second);
  whole_chunks<Functor>(out, x, y, count / kPaddedLength);
  const int64_t done = count / kPaddedLength * kPaddedLength;
  if (done < count) {
    std::array<T, kPaddedLength> padded_x;
    std::array<T, kPaddedLength> padded_y;
    std::array<T, kPaddedLength> padded_out;
    std::fill(std::copy(x + done, x + count, padded_x.begin()), padded_x.end(), 1);
    std::fill(std::copy(y + done, y + count, padded_y.begin()), padded_y.end(), 1);
    whole_chunks<Functor>(padded_out.data(), padded_x.data(), padded_y.data(), 1);
    std::copy_n(padded_out.begin(), count - done, out + done);
  }
}

template <typename Functor, typename T>
BlockKernel kernel_for() {
  if constexpr (!kIsUnary<Functor, T> && !kIsBinary<Functor, T>) {
    throw std::logic_error("the type rules let an unsupported type through");
  } else if constexpr (std::is_same_v<Functor, Exp> && std::is_same_v<T, float>) {
    return padded_loop<MaskedExp, T>;
  } else if constexpr (kStaysScalar<Functor> || (std::is_same_v<Functor, Pow> && !RealNumber<T>)) {
    return scalar_loop<Functor, T>;
  } else if constexpr (RealNumber<T> && std::is_same_v<ResultOf<Functor, T>, T> &&
                       !kIsPlainArithmetic<Functor>) {
    return padded_loop<Functor, T>;
  } else {
    return loop_for<Functor, T>();
  }
}

BlockKernel narrow_nextafter_kernel(DType dtype) {
  return visit_dtype(dtype, []<typename T>(std::type_identity<T>) -> BlockKernel {
    if constexpr (kIsNarrowFloat<T>) {
      return scalar_loop<NextNarrow<T>, float>;
    }
    return nullptr;
  });
}

}  // namespace

BlockKernel functor_kernel(const Node& node, DType dtype) {
  if (node.primitive == Primitive::Nextafter && is_narrow_float(dtype)) {
    return narrow_nextafter_kernel(dtype);
  }
  return visit_functor(node, [&]<typename Functor>(Functor) {
    return visit_compute_type(
        dtype, []<typename T>(std::type_identity<T>) { return kernel_for<Functor, T>(); });
  });
}

BlockKernel combine_kernel(Combine combine, bool ignore_nan, DType dtype) {
  return visit_combiner(combine, ignore_nan, [&]<typename Functor>(Functor) {
    return visit_compute_type(
        dtype, []<typename T>(std::type_identity<T>) { return kernel_for<Functor, T>(); });
  });
}

BlockKernel flush_kernel(DType dtype) {
  return dtype == DType::Float64 ? loop_for<Flush, double>() : loop_for<Flush, float>();
}

}  // namespace nanhunt::cpu
