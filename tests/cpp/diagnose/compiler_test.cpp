// Steps that are finite op by op, and of which a compiled run was seen to fail.
#include <doctest/doctest.h>

#include "bisect/bisect.h"
#include "small_step.h"

namespace nanhunt {
namespace {

// Its square rounds up in float32, and a third of 1 rounds up in bfloat16.
constexpr double kRoundsUp = 1.0002442598342896;

Report bisected(SmallStep& step) {
  step.run();
  return bisect_step(step.session());
}

Finding compiler_fault_of(SmallStep& step) {
  const Report report = bisected(step);
  REQUIRE(report.findings.size() == 1);
  const Finding& finding = report.findings.front();
  CHECK(report.verdict == Verdict::Found);
  CHECK(finding.cause == "kernel-mismatch");
  CHECK(finding.origin.value_or(Origin{}).kind == OriginKind::Compiler);
  CHECK_FALSE(finding.fix.verified.holds.has_value());
  return finding;
}

std::string detail_of(const Finding& finding, const std::string& name) {
  return std::get<std::string>(finding.details.at(name));
}

int line_of(const std::optional<Frame>& frame) {
  return static_cast<int>(frame.value_or(Frame{}).line);
}

// The last value was seen with one NaN. The what-if changes how `reader` reads `source`.
void check_what_if(SmallStep& step, int last, const std::string& what_if, int source, int reader) {
  step.saw_compiled(last, 1);
  const Finding finding = compiler_fault_of(step);
  const Origin origin = finding.origin.value_or(Origin{});
  CHECK(detail_of(finding, "what_if") == what_if);
  CHECK(origin.confirmed.holds == true);
  CHECK(line_of(origin.location) == step.op_of(reader) + 1);
  CHECK(line_of(finding.fix.location) == step.op_of(source) + 1);
}

// sqrt(a * a - b * b), which is NaN for a = b = kRoundsUp once the first product is fused.
struct RootOfDifference {
  RootOfDifference(SmallStep& step, int first, int second)
      : left(step.apply("mul", {first, first})),
        right(step.apply("mul", {second, second})),
        difference(step.apply("sub", {left, right})),
        root(step.apply("sqrt", {difference})) {}

  int left;
  int right;
  int difference;
  int root;
};

TEST_CASE("compiler: a dropped rounding") {
  SmallStep step;
  const int one = step.leaf("one", "batch", {1, 3}, "bfloat16");
  const int three = step.leaf("three", "batch", {3, 3}, "bfloat16");
  const int before = step.apply("div", {one, three});
  step.begin_region("step");
  const int third = step.apply("div", {one, three});
  const int rest = step.apply("sub", {third, before});
  check_what_if(step, step.apply("sqrt", {rest}), "drop a rounding", third, rest);
}

TEST_CASE("compiler: a value that the backward pass computes again, unrounded") {
  SmallStep step;
  const int one = step.leaf("one", "batch", {1, 3}, "bfloat16");
  const int three = step.leaf("three", "batch", {3, 3}, "bfloat16");
  step.begin_region("step");
  const int third = step.apply("div", {one, three});
  const int saved = step.apply("abs", {third});
  step.begin_backward();
  const int rest = step.apply("sub", {third, saved});
  check_what_if(step, step.apply("sqrt", {rest}), "compute a value twice", third, rest);
}

TEST_CASE("compiler: a fused multiply-add, of either product") {
  for (const bool is_first : {true, false}) {
    SmallStep step;
    // The square of 1 + 2^-12 rounds down.
    const int x = step.leaf("x", "batch", {is_first ? kRoundsUp : 1.000244140625, 2});
    step.begin_region("step");
    const RootOfDifference ops(step, x, x);
    check_what_if(step, ops.root, "fuse a multiply-add", is_first ? ops.left : ops.right,
                  ops.difference);
  }
}

TEST_CASE("compiler: a sum that is fused for one reader alone") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {kRoundsUp, 2});
  const int minus_one = step.leaf("shift", "batch", {-1, -1});
  step.begin_region("step");
  const int sum = step.apply("add", {step.apply("mul", {x, x}), minus_one});
  const int rest = step.apply("sub", {sum, step.apply("abs", {sum})});
  check_what_if(step, step.apply("sqrt", {rest}), "compute a value twice", sum, rest);
}

TEST_CASE("compiler: a kept rounding") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {300, 2}, "float16");
  step.begin_region("step");
  const int length = step.apply("abs", {x});
  step.replace_nodes({{{"op", "convert"}, {"dtype", "float32"}, {"args", {0}}},
                      {{"op", "mul"}, {"args", {1, 1}}},
                      {{"op", "sqrt"}, {"args", {2}}},
                      {{"op", "convert"}, {"dtype", "float16"}, {"args", {3}}}});
  check_what_if(step, step.apply("sin", {length}), "keep a rounding", length, length);
}

TEST_CASE("compiler: regrouped arithmetic") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {0, 1});
  const int tiny = step.leaf("tiny", "batch", {1e-30, 1});
  const int huge = step.leaf("huge", "batch", {1e30, 1});
  const int one = step.leaf("one", "constant", {1, 1});
  const int epsilon = step.leaf("epsilon", "constant", {1e-8, 1});
  const int scale = step.leaf("scale", "constant", {1e30, 1});
  const int p = step.leaf("p", "batch", {1, 0});
  step.begin_region("step");
  int inner = kNone;
  int outer = kNone;
  int last = kNone;
  SUBCASE("a / b / c") {
    inner = step.apply("div", {x, tiny});
    last = outer = step.apply("div", {inner, tiny});
  }
  SUBCASE("a / (b / c)") {
    inner = step.apply("div", {huge, huge});
    outer = step.apply("div", {huge, inner});
    last = step.apply("sin", {outer});
  }
  SUBCASE("x * c * d") {
    inner = step.apply("mul", {x, scale});
    last = outer = step.apply("mul", {scale, inner});
  }
  SUBCASE("1 - p + epsilon") {
    inner = step.apply("sub", {one, p});
    outer = step.apply("add", {inner, epsilon});
    last = step.apply("div", {x, outer});
  }
  SUBCASE("epsilon - (p - 1)") {
    inner = step.apply("sub", {p, one});
    outer = step.apply("sub", {epsilon, inner});
    last = step.apply("div", {x, outer});
  }
  check_what_if(step, last, "regroup the arithmetic", inner, outer);
}

TEST_CASE("compiler: a product with a reciprocal") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {41, 82});
  const int divisor = step.leaf("divisor", "constant", {41, 41});
  step.begin_region("step");
  const int ratio = step.apply("div", {x, divisor});
  check_what_if(step, step.apply("acosh", {ratio}), "multiply by a reciprocal", ratio, ratio);
}

TEST_CASE("compiler: a what-if that spoils other results is no reproduction") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {kRoundsUp, 2});
  step.begin_region("step");
  const RootOfDifference wrong(step, x, x);
  step.saw_compiled(wrong.root, 0);
  SUBCASE("alone") {
    const int last = step.apply("exp", {wrong.root});
    step.saw_compiled(last, 1);
    const Finding finding = compiler_fault_of(step);
    CHECK(detail_of(finding, "what_if") == "none");
    CHECK(detail_of(finding, "region") == "step");
    CHECK(detail_of(finding, "first_bad_result") == cat("value", last));
    CHECK(finding.notes[1] == "no what-if reproduces it; tried: fuse a multiply-add");
    CHECK_FALSE(finding.origin.value_or(Origin{}).confirmed.holds.has_value());
  }
  SUBCASE("before the right one") {
    const RootOfDifference right(step, x, x);
    check_what_if(step, step.apply("add", {wrong.root, right.root}), "fuse a multiply-add",
                  right.left, right.difference);
  }
}

TEST_CASE("compiler: a what-if that spoils only some of the bad results is no reproduction") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {kRoundsUp, 2});
  step.begin_region("first");
  step.saw_compiled(step.apply("exp", {x}), 1);
  step.begin_region("second");
  step.saw_compiled(RootOfDifference(step, x, x).root, 1);
  const Finding finding = compiler_fault_of(step);
  CHECK(detail_of(finding, "what_if") == "none");
  CHECK(detail_of(finding, "region") == "first");
}

TEST_CASE("compiler: ops outside a region are left as they are") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {kRoundsUp, 2});
  step.begin_region("step");
  const int square = step.apply("mul", {x, x});
  step.end_region();
  const int rest = step.apply("sub", {square, step.apply("abs", {square})});
  step.saw_compiled(step.apply("sqrt", {rest}), 1);
  CHECK(detail_of(compiler_fault_of(step), "what_if") == "none");
}

TEST_CASE("compiler: with other random draws, only a reproduction blames it") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {kRoundsUp, 2});
  step.begin_region("step", true);
  SUBCASE("reproduced") {
    const RootOfDifference ops(step, x, x);
    check_what_if(step, ops.root, "fuse a multiply-add", ops.left, ops.difference);
  }
  SUBCASE("not reproduced") {
    step.saw_compiled(step.apply("exp", {x}), 1);
    CHECK(bisected(step).verdict == Verdict::Inconclusive);
  }
}

TEST_CASE("compiler: an ordinary fault in a region is itself") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {kRoundsUp, 2});
  step.begin_region("step");
  const int root = RootOfDifference(step, x, x).root;
  step.saw_compiled(root, 1);
  step.saw_compiled(step.apply("acos", {x}), 2);
  CHECK(bisected(step).findings.at(0).cause == "domain-error");
}

TEST_CASE("compiler: an opaque op that was given the NaN is not blamed") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {kRoundsUp, 2});
  step.begin_region("step");
  const RootOfDifference ops(step, x, x);
  step.end_region();
  step.apply("neg", {ops.root});
  step.store_opaque({"nan", 0});
  check_what_if(step, ops.root, "fuse a multiply-add", ops.left, ops.difference);
}

TEST_CASE("compiler: one place among thousands takes a logarithmic number of replays") {
  SmallStep step;
  const int x = step.leaf("x", "batch", {kRoundsUp, 2});
  const int one = step.leaf("one", "batch", {1, 1});
  int sum = one;
  const auto add_harmless_products = [&](int count) {
    for (int i = 0; i < count; ++i) {
      sum = step.apply("add", {step.apply("mul", {sum, one}), one});
    }
  };
  step.begin_region("step");
  add_harmless_products(700);
  const RootOfDifference ops(step, x, x);
  sum = step.apply("add", {sum, ops.root});
  add_harmless_products(323);
  step.saw_compiled(sum, 1);
  const Finding finding = compiler_fault_of(step);
  CHECK(line_of(finding.origin.value_or(Origin{}).location) == step.op_of(ops.difference) + 1);
  // 10 halvings of 1024 places, and a few to choose the what-if and to check it.
  CHECK(std::get<double>(finding.details.at("replays")) <= 16);
}

}  // namespace
}  // namespace nanhunt
