// What the trail notes about one element, in one byte of a Mask.
//
// A mark says which class the element has (NaN, +Inf or -Inf), and by which route it gets to the
// symptom. Each class has one bit for each route, so the marks from several readers of an element
// combine by OR:
//
//   bit     5          4        3          2        1          0
//   class   -Inf       -Inf     +Inf       +Inf     NaN        NaN
//   route   discarded  direct   discarded  direct   discarded  direct
//
// So 0 is not on the trail, 0b000001 is a NaN that spreads directly, and 0b110000 is a -Inf that
// takes both routes.
#pragma once

#include "tensor/counts.h"

namespace nanhunt::trail_mark {

inline constexpr uint8_t kDirect = 1;
// Through a product with a zero that was meant to discard the element.
inline constexpr uint8_t kDiscarded = 2;
inline constexpr uint8_t kBothRoutes = kDirect | kDiscarded;

inline constexpr int kPosInfShift = 2;
inline constexpr int kNegInfShift = 4;

// `classes` has the bits of Badness.
constexpr uint8_t make_mark(uint8_t classes, uint8_t routes) {
  const uint8_t for_nan = (classes & kNan) != 0 ? routes : 0;
  const uint8_t for_positive = (classes & kPosInf) != 0 ? routes << kPosInfShift : 0;
  const uint8_t for_negative = (classes & kNegInf) != 0 ? routes << kNegInfShift : 0;
  return for_nan | for_positive | for_negative;
}

constexpr uint8_t routes(uint8_t mark) {
  return (mark | mark >> kPosInfShift | mark >> kNegInfShift) & kBothRoutes;
}

constexpr uint8_t classes(uint8_t mark) {
  const auto if_marked = [mark](uint8_t one) {
    return (mark & make_mark(one, kBothRoutes)) != 0 ? one : 0;
  };
  return if_marked(kNan) | if_marked(kPosInf) | if_marked(kNegInf);
}

}  // namespace nanhunt::trail_mark
