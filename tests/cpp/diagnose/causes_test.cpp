#include "causes/causes.h"

#include <doctest/doctest.h>

#include "bisect/bisect.h"
#include "small_step.h"

namespace nanhunt {
namespace {

Report report_on(SmallStep& step) {
  step.run();
  return bisect_step(step.session());
}

TEST_CASE("each cause is found by its name and has a page") {
  for (const Cause& cause : all_causes()) {
    Finding finding;
    finding.cause = cause.name;
    CHECK(&cause_of(finding) == &cause);
    CHECK(page_of(cause.name).starts_with(cat("# ", cause.name, "\n")));
  }
}

TEST_CASE("the cause goes by the primitive and by its values") {
  struct Row {
    const char* primitive;
    double value;
    const char* dtype;
    const char* cause;
  };
  for (const Row& row : std::vector<Row>{{"log", 0, "float32", "log-of-nonpositive"},
                                         {"log1p", -2, "float32", "log-of-nonpositive"},
                                         {"sqrt", -1, "float32", "domain-error"},
                                         {"acos", 2, "float32", "domain-error"},
                                         {"rsqrt", 0, "float32", "divide-by-zero"},
                                         {"exp", 100, "float32", "exp-overflow"},
                                         {"exp", 20, "float16", "low-precision-overflow"}}) {
    CAPTURE(row.primitive);
    SmallStep step;
    step.apply(row.primitive, {step.leaf("x", "batch", {0.5, row.value}, row.dtype)});
    const Finding finding = report_on(step).findings.at(0);
    CHECK(finding.cause == row.cause);
    CHECK(finding.samples == Samples{{1}});
    CHECK(finding.confirmed.holds == true);
  }
}

TEST_CASE("a clamp is a fix near the domain and a stopgap far from it") {
  for (const auto& [value, is_fix] : {std::pair(1.0000001, true), std::pair(3.0, false)}) {
    SmallStep step;
    step.apply("acos", {step.leaf("x", "batch", {0.5, 0.9, value})});
    const Finding finding = report_on(step).findings.at(0);
    CHECK((finding.fix.verified.holds == true) == is_fix);
    CHECK(finding.stopgap.has_value() != is_fix);
  }
}

TEST_CASE_FIXTURE(SmallStep, "a search that runs out of room leaves the proof open") {
  const int x = leaf("x", "batch", {1, -1});
  int total = apply("sqrt", {x});
  for (int i = 0; i < 6; ++i) {
    total = apply("add", {total, apply("sqrt", {x})});
  }
  const Report report = report_on(*this);
  CHECK(report.findings.size() == 5);
  CHECK_FALSE(report.findings.front().confirmed.holds.has_value());
  CHECK(report.findings.front().limits.size() == 1);
}

}  // namespace
}  // namespace nanhunt
