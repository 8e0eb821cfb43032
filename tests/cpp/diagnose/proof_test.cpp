// The demo trace has an unsafe `where` around a square root. These tests offer repairs for it.
#include "proof/fixes.h"

#include <doctest/doctest.h>

#include "blame/retention.h"
#include "diagnose/find_fault.h"
#include "session/session.h"

namespace nanhunt {
namespace {

class Demo {
 public:
  Demo() { base_.run(); }

  int op_named(const std::string& name) const {
    int op = 0;
    while (op < trace().op_count() && trace().site(op).name != name) {
      ++op;
    }
    REQUIRE(op < trace().op_count());
    return op;
  }

  Repair changing_input_of(const std::string& name, const SlotChange& change) const {
    return {name, [op = op_named(name), change](Editor& editor) {
              return editor.change_operand({op}, 0, change, false);
            }};
  }

  Fix fix_among(std::vector<Repair> repairs) {
    Fault fault = find_fault(base_, find_symptom(base_).value()).value();
    fault.plan.repairs = std::move(repairs);
    add_fixes(base_, {}, fault, fault.finding);
    return fault.finding.fix;
  }

  const Trace& trace() const { return session_.trace(); }

 private:
  Session session_{"testdata/demo.h5", {}};
  Replay base_{session_.trace(), session_.backend(), {.retention = keep_for_blame}};
};

TEST_CASE_FIXTURE(Demo, "a repair that works is verified") {
  CHECK(fix_among({changing_input_of("aten.sqrt", clamped_to(1e-8, INFINITY))}).verified.holds ==
        true);
}

TEST_CASE_FIXTURE(Demo, "wrong repairs are not verified") {
  const std::vector<Repair> wrong = {
      {"nothing", [](Editor&) { return true; }},
      changing_input_of("aten.sqrt", shifted_by(1e-8)),
      // The root is then finite, and its derivative is not.
      changing_input_of("aten.sqrt", clamped_to(0, INFINITY)),
      changing_input_of("aten._log_softmax", clamped_to(-1, 1)),
  };
  for (const Repair& repair : wrong) {
    CAPTURE(repair.summary);
    CHECK(fix_among({repair}).verified.holds == false);
  }
}

TEST_CASE_FIXTURE(Demo, "the repair that is printed is the one that was verified") {
  Repair right = changing_input_of("aten.sqrt", clamped_to(1e-8, INFINITY));
  right.summary = "the right one";
  const Fix fix = fix_among({changing_input_of("aten.sqrt", shifted_by(1e-8)), right});
  CHECK(fix.summary == "the right one");
  CHECK(fix.verified.holds == true);
}

TEST_CASE_FIXTURE(Demo, "a repair that must keep the loss is refused if it moves it") {
  Repair drastic = changing_input_of("aten.sqrt", shifted_by(100));
  CHECK(fix_among({drastic}).verified.holds == true);
  drastic.must_keep_loss = true;
  CHECK(fix_among({drastic}).verified.holds != true);
}

TEST_CASE_FIXTURE(Demo, "a repair that cannot be expressed is neither verified nor refuted") {
  const Fix fix = fix_among({{"none", [](Editor&) { return false; }}});
  CHECK_FALSE(fix.verified.holds.has_value());
  CHECK_FALSE(fix.verified.reason.empty());
}

}  // namespace
}  // namespace nanhunt
