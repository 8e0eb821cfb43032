// The functions that the C library lacks, in double precision.
#pragma once

#include <cmath>

#include "kernels/portable.h"

namespace nanhunt {

inline constexpr double kPi = 3.14159265358979323846;

NANHUNT_HD inline double inverse_erf(double y) {
  const double size = std::fabs(y);
  if (!(size < 1)) {
    return size == 1 ? y * HUGE_VAL : NAN;
  }
  // Winitzki's approximation is good to three digits, and each Halley step triples them.
  constexpr double kShape = 0.147;
  const double log_term = std::log1p(-size) + std::log1p(size);
  const double middle = 2 / (kPi * kShape) + log_term / 2;
  const double slope_at_zero = 2 / std::sqrt(kPi);
  double x = size < 1e-3 ? size / slope_at_zero
                         : std::sqrt(std::sqrt(middle * middle - log_term / kShape) - middle);
  for (int step = 0; step < 3; ++step) {
    const double excess = size < 0.5 ? std::erf(x) - size : (1 - size) - std::erfc(x);
    x -= excess / (slope_at_zero * std::exp(-x * x) + x * excess);
  }
  return std::copysign(x, y);
}

NANHUNT_HD inline double digamma(double x) {
  if (x == 0) {
    return std::copysign(HUGE_VAL, -x);
  }
  double shift = 0;
  if (x < 0) {
    if (x == std::floor(x)) {
      return NAN;
    }
    shift = -kPi / std::tan(kPi * (x - std::nearbyint(x)));
    x = 1 - x;
  }
  while (x < 16) {
    shift -= 1 / x;
    x += 1;
  }
  // The asymptotic series, whose coefficients are the Bernoulli numbers B(2k) / 2k.
  const double t = 1 / (x * x);
  const double series =
      t * (1.0 / 12 - t * (1.0 / 120 - t * (1.0 / 252 - t * (1.0 / 240 - t / 132))));
  return shift + std::log(x) - 0.5 / x - series;
}

// log(exp(a) + exp(b)), without overflow.
template <RealNumber T>
NANHUNT_HD T log_add_exp(T a, T b) {
  if (a == b && std::isinf(a)) {
    return a;
  }
  return (a > b ? a : b) + std::log1p(std::exp(-std::fabs(a - b)));
}

}  // namespace nanhunt
