#include "blame/trail.h"

#include <doctest/doctest.h>

#include "small_step.h"

namespace nanhunt {
namespace {

using namespace trail_mark;

constexpr uint8_t kDirectNan = make_mark(kNan, kDirect);
constexpr uint8_t kDirectPosInf = make_mark(kPosInf, kDirect);
constexpr uint8_t kDirectNegInf = make_mark(kNegInf, kDirect);

// The worked example of blame/trail.h, with its `y` as the argument.
struct TrailExample : SmallStep {
  void walk(const Json& factors) {
    const int x = leaf("x", "batch", {0, -1, 100, -1});
    const int y = leaf("y", "batch", factors);
    const int keep = leaf("keep", "batch", {true, true, true, false}, "bool");
    a = apply("log", {x});
    b = apply("mul", {a, y});
    loss = apply("select", {keep, b, y});
    Replay& replay = run();
    trail = follow_trail(replay, starts_of(replay, find_symptom(replay).value()));
    fault = first_fault(replay, trail);
  }

  void check_event(size_t index, Event::Kind kind, int value, const Mask& marks) const {
    CAPTURE(index);
    const Event& event = trail.events.at(index);
    CHECK(event.kind == kind);
    CHECK(event.place.op == op_of(value));
    CHECK(event.marks == marks);
  }

  int a = kNone;
  int b = kNone;
  int loss = kNone;
  Trail trail;
  const Event* fault = nullptr;
};

TEST_CASE("a mark has a bit for each class and route") {
  CHECK(make_mark(kNan, kDirect) == 0b000001);
  CHECK(make_mark(kNegInf, kBothRoutes) == 0b110000);
  const uint8_t merged = make_mark(kNan, kDirect) | make_mark(kPosInf, kDiscarded);
  CHECK(classes(merged) == (kNan | kPosInf));
  CHECK(routes(merged) == kBothRoutes);
}

TEST_CASE_FIXTURE(TrailExample, "the trail of the worked example") {
  walk({0, 2, 3e38, 2});
  REQUIRE(trail.events.size() == 3);
  check_event(0, Event::Kind::Birth, a, {kDirectNegInf, kDirectNan, 0, 0});
  check_event(1, Event::Kind::Birth, b, {0, 0, kDirectPosInf, 0});
  check_event(2, Event::Kind::InfToNan, b, {kDirectNan, 0, 0, 0});
  CHECK(fault == &trail.events.front());
  CHECK(trail.masked_products.empty());
  CHECK(trail.next ==
        std::map<int, int>{{op_of(a), op_of(b)}, {op_of(b), op_of(loss)}, {op_of(loss), kNone}});
}

TEST_CASE_FIXTURE(TrailExample, "a zero of a mask gives the discarded route") {
  walk({0, 1, 1, 1});
  check_event(0, Event::Kind::Birth, a, {make_mark(kNegInf, kDiscarded), kDirectNan, 0, 0});
  CHECK_FALSE(trail.events.front().only_discarded());
  REQUIRE(trail.masked_products.size() == 1);
  CHECK(trail.masked_products.front().selection == op_of(b));
  CHECK(trail.masked_products.front().elements == Mask{1, 0, 0, 0});
}

}  // namespace
}  // namespace nanhunt
