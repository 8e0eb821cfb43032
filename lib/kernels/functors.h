// One functor for each element primitive, shared by every backend. A functor accepts exactly the
// compute types of portable.h that its primitive is defined on.
#pragma once

#include <cmath>
#include <complex>

#include "kernels/portable.h"
#include "kernels/special_functions.h"

namespace nanhunt::functors {

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names.
#define NANHUNT_UNARY(Name, Domain, expression) \
  struct Name {                                 \
    template <Domain T>                         \
    NANHUNT_HD auto operator()(T x) const {     \
      return expression;                        \
    }                                           \
  }
#define NANHUNT_BINARY(Name, Domain, expression) \
  struct Name {                                  \
    template <Domain T>                          \
    NANHUNT_HD auto operator()(T x, T y) const { \
      return expression;                         \
    }                                            \
  }
// NOLINTEND(bugprone-macro-parentheses)

NANHUNT_UNARY(Floor, RealNumber, std::floor(x));
NANHUNT_UNARY(Ceil, RealNumber, std::ceil(x));
NANHUNT_UNARY(Trunc, RealNumber, std::trunc(x));
NANHUNT_UNARY(Round, RealNumber, std::nearbyint(x));
NANHUNT_UNARY(Exp, InexactNumber, std::exp(x));
NANHUNT_UNARY(Expm1, RealNumber, std::expm1(x));
NANHUNT_UNARY(Sinh, RealNumber, std::sinh(x));
NANHUNT_UNARY(Cosh, RealNumber, std::cosh(x));
NANHUNT_UNARY(Log, InexactNumber, std::log(x));
NANHUNT_UNARY(Log1p, RealNumber, std::log1p(x));
NANHUNT_UNARY(Sqrt, InexactNumber, std::sqrt(x));
NANHUNT_UNARY(Rsqrt, RealNumber, 1 / std::sqrt(x));
NANHUNT_UNARY(Cbrt, RealNumber, std::cbrt(x));
NANHUNT_UNARY(Asinh, RealNumber, std::asinh(x));
NANHUNT_UNARY(Sin, RealNumber, std::sin(x));
NANHUNT_UNARY(Cos, RealNumber, std::cos(x));
NANHUNT_UNARY(Tan, RealNumber, std::tan(x));
NANHUNT_UNARY(Asin, RealNumber, std::asin(x));
NANHUNT_UNARY(Acos, RealNumber, std::acos(x));
NANHUNT_UNARY(Acosh, RealNumber, std::acosh(x));
NANHUNT_UNARY(Atanh, RealNumber, std::atanh(x));
NANHUNT_UNARY(Erfinv, RealNumber, static_cast<T>(inverse_erf(x)));
NANHUNT_UNARY(Atan, RealNumber, std::atan(x));
NANHUNT_UNARY(Tanh, RealNumber, std::tanh(x));
NANHUNT_UNARY(Logistic, RealNumber, 1 / (1 + std::exp(-x)));
NANHUNT_UNARY(Erf, RealNumber, std::erf(x));
NANHUNT_UNARY(Erfc, RealNumber, std::erfc(x));
NANHUNT_UNARY(Lgamma, RealNumber, std::lgamma(x));
NANHUNT_UNARY(Digamma, RealNumber, static_cast<T>(digamma(x)));
NANHUNT_UNARY(IsFinite, RealNumber, Flag{std::isfinite(x)});
NANHUNT_UNARY(Signbit, RealNumber, Flag{std::signbit(x)});
NANHUNT_UNARY(Not, BitPattern, static_cast<T>(sizeof(T) == 1 ? x ^ 1 : ~x));
NANHUNT_UNARY(Real, ComplexNumber, x.real());
NANHUNT_UNARY(Imag, ComplexNumber, x.imag());

NANHUNT_BINARY(Complex, RealNumber, std::complex<T>(x, y));
NANHUNT_BINARY(Max, OrderedValue, ((x > y) | is_nan(x)) ? x : y);
NANHUNT_BINARY(Min, OrderedValue, ((x < y) | is_nan(x)) ? x : y);
NANHUNT_BINARY(MaxIgnoringNan, OrderedValue, ((x > y) | is_nan(y)) ? x : y);
NANHUNT_BINARY(MinIgnoringNan, OrderedValue, ((x < y) | is_nan(y)) ? x : y);
NANHUNT_BINARY(Atan2, RealNumber, std::atan2(x, y));
NANHUNT_BINARY(Nextafter, RealNumber, std::nextafter(x, y));
// CUDA's hypot overflows at the largest double, even if the other side is too small to count.
NANHUNT_BINARY(Hypot, RealNumber,
               std::fabs(x) + std::fabs(y) == std::fmax(std::fabs(x), std::fabs(y))
                   ? std::fabs(x) + std::fabs(y)
                   : std::hypot(x, y));
NANHUNT_BINARY(And, BitPattern, static_cast<T>(x& y));
NANHUNT_BINARY(Or, BitPattern, static_cast<T>(x | y));
NANHUNT_BINARY(Xor, BitPattern, static_cast<T>(x ^ y));
NANHUNT_BINARY(Eq, typename, Flag{x == y});
NANHUNT_BINARY(Ne, typename, Flag{x != y});
NANHUNT_BINARY(Lt, OrderedValue, Flag{x < y});
NANHUNT_BINARY(Le, OrderedValue, Flag{x <= y});
NANHUNT_BINARY(Gt, OrderedValue, Flag{x > y});
NANHUNT_BINARY(Ge, OrderedValue, Flag{x >= y});
// The combiner of `scan`; it is no element primitive.
NANHUNT_BINARY(LogAddExp, RealNumber, log_add_exp(x, y));

#undef NANHUNT_UNARY
#undef NANHUNT_BINARY

// Integer arithmetic is done unsigned, where wrapping is defined.
template <WholeNumber T>
NANHUNT_HD uint64_t bits(T x) {
  return static_cast<uint64_t>(x);
}

template <WholeNumber T>
NANHUNT_HD bool is_negative(T x) {
  return std::same_as<T, int64_t> && static_cast<int64_t>(x) < 0;
}

template <WholeNumber T>
NANHUNT_HD bool is_minus_one(T x) {
  return is_negative(x) && bits(x) == UINT64_MAX;
}

struct Neg {
  template <InexactNumber T>
  NANHUNT_HD T operator()(T x) const {
    return -x;
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x) const {
    return static_cast<T>(0 - bits(x));
  }
};

struct Abs {
  template <InexactNumber T>
  NANHUNT_HD auto operator()(T x) const {
    return std::abs(x);
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x) const {
    return is_negative(x) ? Neg{}(x) : x;
  }
};

struct Sign {
  template <RealNumber T>
  NANHUNT_HD T operator()(T x) const {
    const T unless_positive = x < 0 ? -1 : x;
    return x > 0 ? 1 : unless_positive;
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x) const {
    return is_negative(x) ? static_cast<T>(-1) : static_cast<T>(x != 0);
  }
};

struct Add {
  template <InexactNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return x + y;
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return static_cast<T>(bits(x) + bits(y));
  }
};

struct Sub {
  template <InexactNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return x - y;
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return static_cast<T>(bits(x) - bits(y));
  }
};

struct Mul {
  template <RealNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return x * y;
  }
  // The plain formula: C's operator recovers infinities from NaN, and the frameworks do not.
  template <ComplexNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return {x.real() * y.real() - x.imag() * y.imag(), x.real() * y.imag() + x.imag() * y.real()};
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return static_cast<T>(bits(x) * bits(y));
  }
};

struct Div {
  template <RealNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return x / y;
  }
  // Smith's method, which does not square the divisor.
  template <ComplexNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    if (y.real() == 0 && y.imag() == 0) {
      return {x.real() / std::abs(y.real()), x.imag() / std::abs(y.real())};
    }
    if (std::abs(y.real()) >= std::abs(y.imag())) {
      const auto ratio = y.imag() / y.real();
      const auto scale = y.real() + y.imag() * ratio;
      return {(x.real() + x.imag() * ratio) / scale, (x.imag() - x.real() * ratio) / scale};
    }
    const auto ratio = y.real() / y.imag();
    const auto scale = y.imag() + y.real() * ratio;
    return {(x.real() * ratio + x.imag()) / scale, (x.imag() * ratio - x.real()) / scale};
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    if (is_minus_one(y)) {
      return Neg{}(x);
    }
    return y == 0 ? 0 : x / y;
  }
};

struct Rem {
  template <RealNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return std::fmod(x, y);
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return y == 0 || is_minus_one(y) ? 0 : x % y;
  }
};

struct Pow {
  template <RealNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return std::pow(x, y);
  }
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    if (is_negative(y) && x != 1 && !is_minus_one(x)) {
      return 0;
    }
    uint64_t power = 1;
    uint64_t square = bits(x);
    for (uint64_t rest = bits(y); rest != 0; rest >>= 1) {
      power *= (rest & 1) != 0 ? square : 1;
      square *= square;
    }
    return static_cast<T>(power);
  }
};

struct Shl {
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    return bits(y) < 64 ? static_cast<T>(bits(x) << y) : 0;
  }
};

struct Shr {
  template <WholeNumber T>
  NANHUNT_HD T operator()(T x, T y) const {
    if (bits(y) < 64) {
      return x >> y;
    }
    return is_negative(x) ? static_cast<T>(-1) : 0;
  }
};

}  // namespace nanhunt::functors
