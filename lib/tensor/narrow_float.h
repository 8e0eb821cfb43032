// The float types narrower than float32, as bit patterns with exact conversions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace nanhunt {

template <typename Bits, int kExponentBits, int kFractionBits, bool kHasInfinity>
struct NarrowFloat {
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1U << (kExponentBits + kFractionBits);
  static constexpr uint32_t kNan = kSign - 1;
  // The first pattern above the finite ones: Inf, or NaN in a type without Inf.
  static constexpr uint32_t kOverflow =
      kHasInfinity ? ((1U << kExponentBits) - 1) << kFractionBits : kNan;

  Bits bits;

  NarrowFloat() = default;

  // Rounds to nearest even, and overflows rather than saturates, as the frameworks do.
  explicit NarrowFloat(double value) {
    const uint32_t sign = std::signbit(value) ? kSign : 0;
    bits = static_cast<Bits>(sign | magnitude_bits(std::fabs(value)));
  }

  explicit operator float() const {
    const uint32_t magnitude = bits & (kSign - 1);
    float value = 0;
    if (magnitude >= kOverflow) {
      const bool infinite = kHasInfinity && magnitude == kOverflow;
      value = infinite ? std::numeric_limits<float>::infinity()
                       : std::numeric_limits<float>::quiet_NaN();
    } else if (magnitude >> kFractionBits == 0) {
      value = static_cast<float>(std::ldexp(magnitude, 1 - kBias - kFractionBits));
    } else {
      value = std::bit_cast<float>((magnitude << (23 - kFractionBits)) + ((127U - kBias) << 23));
    }
    return (bits & kSign) != 0 ? -value : value;
  }

  explicit operator double() const { return static_cast<float>(*this); }

 private:
  static uint32_t magnitude_bits(double magnitude) {
    if (std::isnan(magnitude)) {
      return kNan;
    }
    if (magnitude == 0) {
      return 0;
    }
    const int exponent = std::max(std::ilogb(magnitude), 1 - kBias);
    if (exponent > kBias + 1) {
      return kOverflow;
    }
    // The implicit leading 1 is added into the exponent field, so rounding up into the next
    // exponent and denormals both need no special case.
    const auto units =
        static_cast<uint32_t>(std::nearbyint(std::ldexp(magnitude, kFractionBits - exponent)));
    const auto below = static_cast<uint32_t>(exponent + kBias - 1) << kFractionBits;
    return std::min(below + units, kOverflow);
  }
};

using Float16 = NarrowFloat<uint16_t, 5, 10, true>;
using BFloat16 = NarrowFloat<uint16_t, 8, 7, true>;
using Float8E4M3 = NarrowFloat<uint8_t, 4, 3, false>;
using Float8E5M2 = NarrowFloat<uint8_t, 5, 2, true>;

template <typename T>
inline constexpr bool kIsNarrowFloat = false;
template <typename Bits, int kExponentBits, int kFractionBits, bool kHasInfinity>
inline constexpr bool
    kIsNarrowFloat<NarrowFloat<Bits, kExponentBits, kFractionBits, kHasInfinity>> = true;

// The types below occur only in checkpoints, so they are only ever widened. None has Inf.

// The value of an exponent field and the fraction field below it.
inline float finite_magnitude(uint32_t fields, int fraction_bits, int bias) {
  const auto exponent = static_cast<int>(fields >> fraction_bits);
  const uint32_t one = 1U << fraction_bits;
  const uint32_t units = fields % one + (exponent > 0 ? one : 0);
  return std::ldexp(static_cast<float>(units), std::max(exponent, 1) - bias - fraction_bits);
}

// A float8 whose only NaN is the bit pattern of -0, and whose bias is one more than usual.
template <int kFractionBits>
float widen_fnuz(uint8_t bits) {
  const float magnitude = finite_magnitude(bits & 0x7F, kFractionBits, 1 << (6 - kFractionBits));
  if (bits == 0x80) {
    return std::numeric_limits<float>::quiet_NaN();
  }
  return bits > 0x80 ? -magnitude : magnitude;
}

// A power of two, with no sign and no zero.
inline float widen_e8m0(uint8_t bits) {
  return bits == 0xFF ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, bits - 127);
}

inline float widen_e2m1(uint8_t bits) {
  const float magnitude = finite_magnitude(bits & 7, 1, 1);
  return (bits & 8) != 0 ? -magnitude : magnitude;
}

}  // namespace nanhunt
