#include "graph/curve.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

namespace nanhunt {

void sort_by_step(Curve& curve) {
  std::ranges::stable_sort(curve, {}, &CurvePoint::step);
  Curve kept;
  std::set<uint64_t> seen;
  for (const CurvePoint& point : curve) {
    if (!kept.empty() && kept.back().step != point.step) {
      seen.clear();
    }
    if (seen.insert(std::bit_cast<uint64_t>(point.value)).second) {
      kept.push_back(point);
    }
  }
  curve = std::move(kept);
}

Curve between(const Curve& curve, int64_t first, int64_t last) {
  const auto begin = std::ranges::lower_bound(curve, first, {}, &CurvePoint::step);
  return {begin, std::ranges::upper_bound(begin, curve.end(), last, {}, &CurvePoint::step)};
}

Curve finite_part(Curve curve) {
  std::erase_if(curve, [](const CurvePoint& point) { return !std::isfinite(point.value); });
  return curve;
}

std::optional<Extremes> extremes_of(const Curve& curve) {
  const Curve finite = finite_part(curve);
  if (finite.empty()) {
    return std::nullopt;
  }
  return Extremes{std::ranges::min(finite, {}, &CurvePoint::value),
                  std::ranges::max(finite, {}, &CurvePoint::value)};
}

}  // namespace nanhunt
