#include "blame/dependence.h"

#include <doctest/doctest.h>

#include "small_step.h"

namespace nanhunt {
namespace {

using Sources = std::vector<Mask>;

// An op on x = [1, 2, 3, 4], indexes = [3, 0, 3, 1] and flags = [true, false, false, true], which
// are its slots 0, 1 and 2.
struct OneOp : SmallStep {
  void run_nodes(const char* nodes) {
    const int x = leaf("x", "batch", {1, 2, 3, 4});
    const int indexes = leaf("indexes", "batch", {3, 0, 3, 1}, "int64");
    const int flags = leaf("flags", "batch", {true, false, false, true}, "bool");
    // Slot 3 is x again, since apply() gives the result the type of its last operand.
    apply("add", {x, indexes, flags, x});
    replace_nodes(Json::parse(nodes));
    values.emplace(run(), 0);
  }

  // For each element of the node, the elements of the argument that it comes from. Checks that
  // forward() gives the same relation as backward().
  Sources sources(int slot, size_t arg, bool chosen_only = true) {
    const Dependence dependence(values.value(), slot, arg, chosen_only);
    const int64_t size = values.value().at(slot).size();
    Sources all;
    for (int64_t result = 0; result < size; ++result) {
      const Mask& from = all.emplace_back(dependence.backward(only(result, size)));
      for (int64_t at = 0; at < std::ssize(from); ++at) {
        CHECK(dependence.forward(only(at, std::ssize(from))).at(result) == from[at]);
      }
    }
    return all;
  }

  static constexpr int kFirstNode = 4;
  std::optional<BodyValues> values;
};

TEST_CASE_FIXTURE(OneOp, "a running sum depends on the elements up to its own") {
  run_nodes(R"([{"op": "scan", "args": [0], "combine": "sum", "axis": 0}])");
  CHECK(sources(kFirstNode, 0) == Sources{{1, 0, 0, 0}, {1, 1, 0, 0}, {1, 1, 1, 0}, {1, 1, 1, 1}});
}

TEST_CASE_FIXTURE(OneOp, "a select depends on a side only where it takes that side") {
  run_nodes(R"([{"op": "select", "args": [2, 0, 3]}])");
  CHECK(sources(kFirstNode, 1) == Sources{{1, 0, 0, 0}, {0, 0, 0, 0}, {0, 0, 0, 0}, {0, 0, 0, 1}});
  CHECK(sources(kFirstNode, 2) == Sources{{0, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 0}});
  CHECK(sources(kFirstNode, 2, false).front() == Mask{1, 0, 0, 0});
}

TEST_CASE_FIXTURE(OneOp, "a gather depends on the elements that its indexes name") {
  run_nodes(R"([{"op": "gather", "args": [0, 1]}])");
  CHECK(sources(kFirstNode, 0) == Sources{{0, 0, 0, 1}, {1, 0, 0, 0}, {0, 0, 0, 1}, {0, 1, 0, 0}});
}

TEST_CASE_FIXTURE(OneOp, "a scatter that sets keeps only the elements that it does not write") {
  run_nodes(R"([{"op": "scatter", "args": [0, 3, 1], "combine": "set"}])");
  CHECK(sources(kFirstNode, 0) == Sources{{0, 0, 0, 0}, {0, 0, 0, 0}, {0, 0, 1, 0}, {0, 0, 0, 0}});
  CHECK(sources(kFirstNode, 1) == Sources{{0, 1, 0, 0}, {0, 0, 0, 1}, {0, 0, 0, 0}, {1, 0, 1, 0}});
}

TEST_CASE_FIXTURE(OneOp, "a matrix product depends on a row and a column") {
  run_nodes(R"([{"op": "view", "args": [0], "shape": [2, 2]},
                {"op": "dot", "args": [4, 4]},
                {"op": "view", "args": [5], "shape": [4], "strides": [-1], "offset": 3}])");
  CHECK(sources(5, 0) == Sources{{1, 1, 0, 0}, {1, 1, 0, 0}, {0, 0, 1, 1}, {0, 0, 1, 1}});
  CHECK(sources(5, 1) == Sources{{1, 0, 1, 0}, {0, 1, 0, 1}, {1, 0, 1, 0}, {0, 1, 0, 1}});
  CHECK(sources(6, 0) == Sources{{0, 0, 0, 1}, {0, 0, 1, 0}, {0, 1, 0, 0}, {1, 0, 0, 0}});
}

}  // namespace
}  // namespace nanhunt
