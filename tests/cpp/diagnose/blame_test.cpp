#include <doctest/doctest.h>

#include "blame/origin.h"
#include "small_step.h"

namespace nanhunt {
namespace {

Event birth_in(Replay& replay) {
  const Trail trail = follow_trail(replay, starts_of(replay, find_symptom(replay).value()));
  const Event* birth = first_fault(replay, trail);
  REQUIRE(birth != nullptr);
  return *birth;
}

// The element of a result, as one that should not be negative.
WrongElement negative(Elements& elements, int op, int64_t position) {
  return {elements.of(elements.trace.results(op).front().view, position),
          WrongElement::Kind::Outside, 0};
}

TEST_CASE_FIXTURE(SmallStep, "the birth is on the trail, not the first op with a NaN") {
  const int x = leaf("x", "batch", {-1, 0});
  const int y = leaf("y", "batch", {1, 0});
  apply("sqrt", {x});
  const int logs = apply("log", {y});
  apply("neg", {logs});
  const Event birth = birth_in(run());
  CHECK(birth.kind == Event::Kind::Birth);
  CHECK(birth.place.op == op_of(logs));
  CHECK(first_marked(birth.marks) == 1);
}

TEST_CASE_FIXTURE(SmallStep, "the trail takes only the side that a select chose") {
  const int first = leaf("first", "batch", {true, false}, "bool");
  const int x = leaf("x", "batch", {1, -1});
  const int discarded = apply("sqrt", {x});
  const int chosen = apply("log", {x});
  apply("select", {first, discarded, chosen});
  const Event birth = birth_in(run());
  CHECK(birth.place.op == op_of(chosen));
}

TEST_CASE_FIXTURE(SmallStep, "a NaN that was there from the start is a leaf's") {
  const int x = leaf("x", "batch", {1, "nan"});
  apply("exp", {x});
  const Event birth = birth_in(run());
  CHECK(birth.kind == Event::Kind::Leaf);
  CHECK(birth.value == x);
}

TEST_CASE_FIXTURE(SmallStep, "the walk finds the sum that wrapped around") {
  const int seen = leaf("seen", "buffer", {5, 2147483640}, "int32");
  const int more = leaf("more", "batch", {16, 16}, "int32");
  const int sum = apply("add", {seen, more});
  const int count = convert(sum, "float32");
  Elements elements(run());
  const OriginPath path = find_origin(elements, negative(elements, op_of(count), 1)).path.value();
  CHECK(path.kind == OriginKind::IntegerOverflow);
  CHECK(path.origin().element.place.op == op_of(sum));
  CHECK(path.exact == 2147483656.0);
}

TEST_CASE_FIXTURE(SmallStep, "the walk follows the factor that has the wrong sign") {
  const int x = leaf("x", "batch", {1, 2, 3, 4});
  const int scale = leaf("scale", "parameter", {1, 1, -2, 1});
  const int product = apply("mul", {x, scale});
  Elements elements(run());
  const OriginPath path = find_origin(elements, negative(elements, op_of(product), 2)).path.value();
  CHECK(path.kind == OriginKind::State);
  CHECK(path.origin().element.value == scale);
}

TEST_CASE_FIXTURE(SmallStep, "a walk that meets its limit says so and names no origin") {
  int value = leaf("x", "batch", {1, 2, 3, -4});
  for (int i = 0; i < 20; ++i) {
    value = apply("neg", {value});
  }
  Elements elements(run());
  const WrongElement start = negative(elements, op_of(value), 3);
  CHECK(find_origin(elements, start).path.value().kind == OriginKind::Input);
  const OriginSearch cut_short = find_origin(elements, start, 10);
  CHECK(cut_short.met_limit);
  CHECK_FALSE(cut_short.path.has_value());
}

TEST_CASE_FIXTURE(SmallStep, "the rounding that counts is the one that makes the zero") {
  const int half = convert(leaf("x", "batch", {0.3, 1e-4}), "float16");
  const int square = apply("mul", {half, half});
  const int root = convert(apply("sqrt", {square}), "float32");
  Elements elements(run());
  WrongElement zero = negative(elements, op_of(root), 1);
  zero.kind = WrongElement::Kind::TooSmall;
  const OriginPath path = find_rounding(elements, zero).path.value();
  CHECK(path.origin().element.place.op == op_of(square));
  CHECK(path.exact == doctest::Approx(1e-8).scale(0));
}

}  // namespace
}  // namespace nanhunt
