#include <doctest/doctest.h>

#include "random_body.h"

namespace nanhunt::testing {

TEST_CASE("random bodies agree with the reference") {
  const std::vector<Shape> shapes = {{5}, {4, 4}, {3, 1, 5}, {2, 3, 4}, {35, 2}};
  for (uint64_t seed = 0; seed < 1500; ++seed) {
    INFO("seed ", seed);
    const RandomBody random(seed, seed % 25 == 0 ? Shape{3, 21, 37} : shapes[seed % shapes.size()]);
    check_body(random.body, random.operands, {});
  }
}

}  // namespace nanhunt::testing
