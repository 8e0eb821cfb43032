// A what-if that takes results from earlier replays ends exactly as one that runs every op.
#include <doctest/doctest.h>

#include <cstring>

#include "blame/retention.h"
#include "diagnose/find_fault.h"
#include "proof/proof.h"
#include "session/session.h"

namespace nanhunt {
namespace {

class TwoWays {
 public:
  explicit TwoWays(const std::string& path) : session_(path, {}) {
    reusing_.run();
    plain_.run();
  }

  const Trace& trace() const { return session_.trace(); }
  Replay& base() { return reusing_; }

  // Gives how many ops the what-if ran, with reuse and without.
  std::pair<int, int> try_both(const WhatIf& edits) {
    Replay quick(reusing_, edits);
    Replay slow(plain_, edits);
    quick_ops_ = slow_ops_ = 0;
    quick.run();
    slow.run();
    const std::pair ran(quick_ops_, slow_ops_);

    CHECK(quick.stop().has_value() == slow.stop().has_value());
    CHECK(quick.decisions() == slow.decisions());
    for (int output = 0; output < std::ssize(trace().outputs); ++output) {
      CHECK(quick.output_counts(output) == slow.output_counts(output));
    }
    for (int value = 0; value < std::ssize(trace().values); ++value) {
      CHECK(quick.counts(value) == slow.counts(value));
      if (slow.counts(value)) {
        const std::vector<double> mine = quick.read(trace().result_of(value).view).values();
        const std::vector<double> theirs = slow.read(trace().result_of(value).view).values();
        CHECK(std::ranges::equal(mine, theirs, [](double one, double other) {
          return one == other || (std::isnan(one) && std::isnan(other));
        }));
      }
    }
    return ran;
  }

 private:
  Session session_;
  int quick_ops_ = 0;
  int slow_ops_ = 0;
  Replay reusing_{trace(),
                  session_.backend(),
                  {.retention = keep_for_blame, .on_progress = [this](int, int) { ++quick_ops_; }}};
  // Whoever listens to each op gets every op run.
  Replay plain_{trace(), session_.backend(), {.retention = keep_for_blame, .on_op = [this](int) {
                                                ++slow_ops_;
                                              }}};
};

TEST_CASE("a guard equals the base after its where, and the confirmation after its gradient") {
  TwoWays step("testdata/demo.h5");
  const Fault fault = find_fault(step.base(), find_symptom(step.base()).value()).value();
  WhatIf harmless;
  REQUIRE(make_harmless(step.base(), fault, 0, harmless));
  step.try_both(harmless);

  WhatIf guarded;
  Editor editor(step.trace(), guarded);
  REQUIRE(fault.plan.repairs.front().apply(editor));
  const auto [quick, slow] = step.try_both(guarded);
  CHECK(quick < 8);
  CHECK(slow > 3 * quick);
}

TEST_CASE("reuse changes the outcome of no what-if") {
  for (const std::string name : {"torch-where", "torch-float16", "tensorflow-label", "jax-scan"}) {
    TwoWays step("testdata/format-1/" + name + ".h5");
    const int stride = step.trace().op_count() / 12 + 1;
    for (int op = 0; op < step.trace().op_count(); op += stride) {
      // Each twice, so that the second finds the first.
      for (const int kind : {0, 0, 1, 1, 2}) {
        CAPTURE(name);
        CAPTURE(op);
        WhatIf edits;
        Editor editor(step.trace(), edits);
        const bool applies = kind == 0   ? editor.touch(op)
                             : kind == 1 ? editor.scrub(op, {.limit = 0.1})
                                         : editor.tolerate(op);
        if (applies) {
          step.try_both(edits);
        }
      }
    }
  }
}

}  // namespace
}  // namespace nanhunt
