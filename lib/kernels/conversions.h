// Conversions between element types that C++ leaves undefined or lacks.
#pragma once

#include <bit>
#include <cmath>
#include <limits>

#include "kernels/portable.h"
#include "tensor/narrow_float.h"

namespace nanhunt {

// Rounds toward zero, as x86 does: NaN and values out of range give INT32_MIN or INT64_MIN, of
// which a narrower type keeps the low bits.
template <std::integral To>
NANHUNT_HD To truncate_as_x86(double value) {
  if constexpr (sizeof(To) < 4 || std::same_as<To, int32_t>) {
    const bool fits = value > -0x1p31 - 1 && value < 0x1p31;
    return static_cast<To>(fits ? static_cast<int32_t>(value) : INT32_MIN);
  } else {
    if (std::same_as<To, uint64_t> && value >= 0x1p63) {
      return value < 0x1p64 ? static_cast<To>(value) : 0;
    }
    const bool fits = value >= -0x1p63 && value < 0x1p63;
    return static_cast<To>(fits ? static_cast<int64_t>(value) : INT64_MIN);
  }
}

template <std::integral To>
NANHUNT_HD To truncate_saturating(double value) {
  constexpr To kLowest = std::numeric_limits<To>::lowest();
  constexpr To kHighest = std::numeric_limits<To>::max();
  if (std::isnan(value)) {
    return 0;
  }
  if (value <= static_cast<double>(kLowest)) {
    return kLowest;
  }
  return value >= static_cast<double>(kHighest) ? kHighest : static_cast<To>(value);
}

// NarrowFloat's own conversions without branches, so that loops over them are vectorised.
template <typename Bits, int kExponentBits, int kFractionBits, bool kHasInfinity>
NANHUNT_HD float widen_float(NarrowFloat<Bits, kExponentBits, kFractionBits, kHasInfinity> value) {
  using Narrow = decltype(value);
  constexpr int kShift = 23 - kFractionBits;
  if constexpr (kExponentBits == 8) {
    return std::bit_cast<float>(uint32_t{value.bits} << kShift);
  } else {
    constexpr auto kSmallest = std::bit_cast<float>((128 - Narrow::kBias - kFractionBits) << 23);
    const uint32_t magnitude = value.bits & (Narrow::kSign - 1);
    const uint32_t sign = (value.bits & Narrow::kSign) << (31 - kExponentBits - kFractionBits);
    const float denormal = static_cast<float>(static_cast<int32_t>(magnitude)) * kSmallest;
    uint32_t bits = (magnitude << kShift) + ((127U - Narrow::kBias) << 23);
    bits = magnitude < 1U << kFractionBits ? std::bit_cast<uint32_t>(denormal) : bits;
    bits |= magnitude >= Narrow::kOverflow ? 0x7f800000 : 0;
    return std::bit_cast<float>(sign | bits);
  }
}

// The second argument only selects the narrow type. Gives its bit pattern.
template <typename Bits, int kExponentBits, int kFractionBits, bool kHasInfinity>
NANHUNT_HD Bits narrow_float(float value,
                             NarrowFloat<Bits, kExponentBits, kFractionBits, kHasInfinity> type) {
  using Narrow = decltype(type);
  constexpr int kShift = 23 - kFractionBits;
  constexpr uint32_t kRebias = (127U - Narrow::kBias) << 23;
  const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
  const uint32_t sign = (std::bit_cast<uint32_t>(value) >> 31) << (kExponentBits + kFractionBits);
  const uint32_t half_to_even = (1U << (kShift - 1)) - 1 + ((magnitude >> kShift) & 1);
  uint32_t bits = (magnitude - kRebias + half_to_even) >> kShift;
  bits = bits < Narrow::kOverflow ? bits : Narrow::kOverflow;
  if constexpr (kExponentBits < 8) {
    // One ulp of this number is the narrow type's smallest denormal, so adding it does the
    // rounding.
    constexpr uint32_t kRounder = kRebias + ((kShift + 1U) << 23);
    const float sum = std::fabs(value) + std::bit_cast<float>(kRounder);
    bits = magnitude < kRebias + (1U << 23) ? std::bit_cast<uint32_t>(sum) - kRounder : bits;
  }
  return static_cast<Bits>(sign | (magnitude > 0x7f800000 ? Narrow::kNan : bits));
}

// Sets the last bit of an inexact result. Rounding that to a narrower type is then the same as
// rounding `value` directly.
NANHUNT_HD inline float round_to_odd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) {
    return nearest;
  }
  const uint32_t beyond = std::fabs(nearest) > std::fabs(value) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - beyond) | 1);
}

// nextafter in a narrow float type, which holds both arguments exactly.
template <typename Narrow>
NANHUNT_HD float next_narrow(float from, float toward) {
  if (std::isnan(from) || std::isnan(toward)) {
    return from + toward;
  }
  if (from == toward) {
    return toward;
  }
  Narrow next{};
  next.bits = narrow_float(from == 0 ? std::copysign(0.0F, toward) : from, next);
  const bool outward = from == 0 || (from < toward) == (from > 0);
  next.bits += outward ? 1 : -1;
  return widen_float(next);
}

}  // namespace nanhunt
