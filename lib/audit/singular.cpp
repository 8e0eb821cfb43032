#include "audit/singular.h"

#include "graph/chunks.h"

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
  int64_t count = 0;
  for_each_pair(values.aligned_arg(slot, 0), values.aligned_arg(slot, node.args.size() - 1),
                [&](double first, double last) {
                  if (is_power) {
                    count += first == 0 && last > 0 && last < 1;
                  } else if (maths.is_bounded()) {
                    count += std::isfinite(first) && (first == maths.low || first == maths.high);
                  } else {
                    count += first == 0 && last == 0;
                  }
                });
  return count;
}

}  // namespace nanhunt
