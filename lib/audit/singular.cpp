#include "audit/singular.h"

namespace nanhunt {

bool is_exponential(const Node& node) {
  return info(node.primitive).maths.overflow == Overflow::Exponential;
}

bool can_be_singular(const Node& node) {
  return info(node.primitive).maths.singular || is_exponential(node);
}

size_t critical_arg(const Node& node) {
  return info(node.primitive).maths.pole.value_or(0);
}

bool reaches_singular_point(const Node& node, Range range) {
  const Maths& maths = info(node.primitive).maths;
  if (!maths.is_bounded()) {
    return maths.singular && range.holds(0);
  }
  return (std::isfinite(maths.low) && range.low <= maths.low) ||
         (std::isfinite(maths.high) && range.high >= maths.high);
}

int64_t count_infinite_slopes(BodyValues& values, int slot) {
  const Node& node = values.body().node(slot);
  const Maths& maths = info(node.primitive).maths;
  const bool is_power = node.primitive == Primitive::Pow;
  // At a pole the value itself is infinite.
  if (!maths.singular || (maths.pole && !is_power)) {
    return 0;
  }
  const std::vector<double> first = values.aligned_arg(slot, 0).values();
  const std::vector<double> last = values.aligned_arg(slot, node.args.size() - 1).values();
  int64_t count = 0;
  for (size_t i = 0; i < first.size(); ++i) {
    if (is_power) {
      count += first[i] == 0 && last[i] > 0 && last[i] < 1;
    } else if (maths.is_bounded()) {
      count += std::isfinite(first[i]) && (first[i] == maths.low || first[i] == maths.high);
    } else {
      count += first[i] == 0 && last[i] == 0;
    }
  }
  return count;
}

}  // namespace nanhunt
