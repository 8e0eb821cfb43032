// How the formats word a finding, on findings that are made here.
#include <doctest/doctest.h>

#include <sstream>

#include "report/formats.h"
#include "report/help.h"
#include "report/text.h"

namespace nanhunt {
namespace {

bool has(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

OpSummary op_at(int index, const std::string& name, const Frame& frame) {
  OpSummary op;
  op.index = index;
  op.name = name;
  op.location = frame;
  return op;
}

class WrappedCounter {
 public:
  WrappedCounter() {
    const Frame start{"train.py", 9, "main", "seen = zeros(int32)"};
    const Frame add{"train.py", 19, "step", "    seen += len(batch)"};
    const Frame root{"train.py", 24, "step", "    scale = sqrt(seen)", 12, 22};
    finding.cause = "domain-error";
    finding.headline = "sqrt of a negative number";
    finding.step = 20;
    finding.op = op_at(7, "sqrt", root);
    finding.location = root;
    finding.label = "sqrt(-5) is NaN";
    finding.symptom = "makes the loss NaN";
    finding.notes = {"first note", "second note", "third note"};
    finding.confirmed = {true, ""};
    finding.origin =
        origin = {OriginKind::IntegerOverflow, "add", -5, "wraps around", add, 14, {true, ""},
                  {{op_at(3, "add", add), -5}}};
    finding.fix = {"Keep `seen` in int64",
                   {true, ""},
                   "the step ends finite",
                   start,
                   "--- a/train.py\n+++ b/train.py\n@@ -8,3 +8,3 @@\n \n-seen = zeros(int32)\n"
                   "+seen = zeros(int64)\n \n"};
    finding.stopgap = Fix{"Clamp it", {true, ""}, "the loss is 3"};
    finding.advice = "Look at the counter";
  }

  std::string text(Verbosity verbosity = Verbosity::Brief) const {
    std::ostringstream out;
    Terminal terminal(out, false);
    write_text(terminal, finding, verbosity);
    return out.str();
  }

  std::map<std::string, std::string> in_every_format() const {
    Report report;
    report.verdict = Verdict::Found;
    report.findings = {finding};
    const ReportContext context{"0", SourceRoot(""), nullptr};
    std::map<std::string, std::string> all;
    for (const Format& format : all_formats()) {
      if (format.name != "json" && format.name != "sarif" && format.name != "patch") {
        std::ostringstream out;
        format.printer<Report>()(out, report, context);
        all[std::string(format.name)] = out.str();
      }
    }
    return all;
  }

  Finding finding;
  Origin origin;
};

TEST_CASE_FIXTURE(WrappedCounter, "the text has the birth and the origin and the edit") {
  CHECK(text() == R"(error[domain-error]: sqrt of a negative number
  --> train.py:24  step 20, forward; place confirmed by replay
   |
19 |     seen += len(batch)
   |     ^^^^^^^^^^^^^^^^^^ origin: wraps around, since step 14
...
24 |     scale = sqrt(seen)
   |             ^^^^^^^^^^ sqrt(-5) is NaN
   |
   = op 7 (sqrt): makes the loss NaN
   = first note
   = second note
help: Keep `seen` in int64
  --> train.py:9
   |
 9 - seen = zeros(int32)
 9 + seen = zeros(int64)
   |
   = verified by replay: the step ends finite
stopgap: Clamp it
   = it gets this step through, but may only hide the fault: the loss is 3
)");
}

TEST_CASE_FIXTURE(WrappedCounter, "the verbose text has the rest") {
  for (const std::string part : {"third note", "from the origin: add (train.py:19) gives -5",
                                 "the origin is confirmed", "advice: Look at the counter"}) {
    CAPTURE(part);
    CHECK(has(text(Verbosity::Verbose), part));
    CHECK_FALSE(has(text(), part));
  }
}

TEST_CASE_FIXTURE(WrappedCounter, "no format leaves out an origin or a stopgap or a limit") {
  finding.handled = true;
  finding.limits = {"one walk stopped", "another search stopped"};
  for (const auto& entry : in_every_format()) {
    CAPTURE(entry.first);
    const std::string& output = entry.second;
    for (const std::string part : {"origin: wraps around", "topgap:", "Clamp it", "zeros(int64)",
                                   "one walk stopped", "another search stopped"}) {
      CHECK_MESSAGE(has(output, part), part);
    }
    CHECK_FALSE(has(output, "cure is known"));
  }
}

TEST_CASE_FIXTURE(WrappedCounter, "a fix that is not verified is no cure in any format") {
  for (const Proof& proof : {Proof{false, ""}, Proof{std::nullopt, "no edit expresses it"}}) {
    finding.fix.verified = proof;
    for (const auto& entry : in_every_format()) {
      CAPTURE(entry.first);
      const std::string& output = entry.second;
      CHECK(has(output, "o cure is known"));
      CHECK(has(output, "Look at the counter"));
      CHECK(!has(output, "verified by replay"));
    }
  }
}

TEST_CASE_FIXTURE(WrappedCounter, "an origin without a line or a proof is told as such") {
  origin.kind = OriginKind::State;
  origin.name = "seen";
  origin.location.reset();
  origin.confirmed = {std::nullopt, "the op is opaque"};
  finding.origin = origin;
  CHECK(has(text(), "\npossible origin: `seen`: wraps around"));
  for (const auto& entry : in_every_format()) {
    CAPTURE(entry.first);
    const std::string& output = entry.second;
    CHECK((has(output, "ossible origin") && has(output, "wraps around")));
  }
}

TEST_CASE_FIXTURE(WrappedCounter, "a place that is not confirmed is said before the notes") {
  finding.confirmed = {false, ""};
  CHECK(has(text(), "NaN\n   = the place is not confirmed"));
  CHECK_FALSE(has(text(), "place confirmed"));
}

TEST_CASE_FIXTURE(WrappedCounter, "a patch and an origin stay text") {
  origin.label = "<img>\x1b[2J";
  finding.origin = origin;
  finding.fix.patch = "--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+<img>\x1b[2J\n";
  auto all = in_every_format();
  for (const auto& entry : all) {
    CAPTURE(entry.first);
    const std::string& output = entry.second;
    CHECK(!has(output, "\x1b"));
  }
  CHECK_FALSE(has(all["html"] + all["junit"], "<img>"));
}

TEST_CASE("changed lines have their numbers in every hunk") {
  std::string shown;
  for (const ChangedLine& line :
       changed_lines("--- a/x\n+++ b/x\n@@ -1,2 +1,3 @@\n a\r\n+b\r\n c\r\n"
                     "@@ -99 +100 @@\n--- d\n\\ No newline\n+++ e\n")) {
    shown += std::to_string(line.number) + (line.is_added ? "+" : "-") + line.code + ";";
  }
  CHECK(shown == "2+b;99--- d;100+++ e;");
  CHECK(changed_lines("").empty());
}

}  // namespace
}  // namespace nanhunt
