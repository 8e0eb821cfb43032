#include "finding/wording.h"
#include "report/formats.h"
#include "report/sentences.h"
#include "report/text.h"

namespace nanhunt {
namespace {

std::string attribute(const char* name, std::string_view value) {
  return cat(" ", name, "=\"", markup_text(value), "\"");
}

std::string escaped_text_of(const Finding& finding) {
  std::stringstream text;
  Terminal terminal(text, false);
  write_text(terminal, finding, Verbosity::Verbose);
  std::string escaped;
  for (std::string line; std::getline(text, line);) {
    escaped += markup_text(line) + '\n';
  }
  return escaped;
}

// CI systems follow a test by its name, so that holds no step.
void open_case(std::ostream& out, const Report& report, const Finding& finding,
               const SourceRoot& sources) {
  const std::optional<Frame>& frame = finding.location;
  out << "    <testcase" << attribute("classname", job_of(report))
      << attribute("name", finding.cause + (frame ? " at " + file_and_line(*frame, sources) : ""));
  if (frame) {
    out << attribute("file", sources.shown(*frame)) << attribute("line", cat(frame->line));
  }
  out << ">\n";
}

bool is_skipped(const Report& report) {
  return report.verdict == Verdict::Clean && report.trace.empty() &&
         (report.command == Command::Audit || !report.run);
}

void write_step_case(std::ostream& out, const Report& report) {
  const bool has_spike = std::ranges::count(report.warnings, kSpikeWarning, &Warning::cause) > 0;
  out << "    <testcase" << attribute("classname", job_of(report))
      << attribute("name", report.command == Command::Diff    ? "no difference"
                           : report.command == Command::Audit ? "no traps"
                           : has_spike                        ? "no spike"
                                                              : "no NaN or Inf")
      << ">\n";
  const std::string message = attribute("message", conclusion_of(report));
  if (report.verdict == Verdict::Inconclusive) {
    out << "      <error type=\"inconclusive\"" << message << "/>\n";
  } else if (is_skipped(report)) {
    out << "      <skipped" << message << "/>\n";
  }
  out << "    </testcase>\n";
}

}  // namespace

void write_junit(std::ostream& out, const Report& report, const ReportContext& context) {
  const size_t tests = std::max<size_t>(report.findings.size(), 1) + report.accepted.size();
  const std::string totals =
      cat(attribute("name", job_of(report)), attribute("tests", cat(tests)),
          attribute("failures", cat(report.findings.size())),
          attribute("errors", report.verdict == Verdict::Inconclusive ? "1" : "0"));
  const size_t skipped = report.accepted.size() + (is_skipped(report) ? 1 : 0);
  out << "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites" << totals << ">\n  <testsuite"
      << totals << attribute("skipped", cat(skipped)) << ">\n";

  if (report.findings.empty()) {
    write_step_case(out, report);
  }
  for (const Finding& finding : report.findings) {
    open_case(out, report, finding, context.sources);
    out << "      <failure" << attribute("type", finding.cause)
        << attribute("message", finding.headline) << ">" << escaped_text_of(finding)
        << "</failure>\n    </testcase>\n";
  }
  for (const Finding& finding : report.accepted) {
    open_case(out, report, finding, context.sources);
    out << "      <skipped message=\"accepted by the baseline\"/>\n    </testcase>\n";
  }

  out << "    <system-out>";
  for (const Warning& warning : report.warnings) {
    out << markup_text(cat("warning[", warning.cause, "]: ", warning.message,
                           warning.op ? "; " + op_row(*warning.op) : ""))
        << '\n';
  }
  for (const std::string& note : report.notes) {
    out << "note: " << markup_text(note) << '\n';
  }
  out << verdict_of(report) << ": " << markup_text(conclusion_of(report))
      << "</system-out>\n  </testsuite>\n</testsuites>\n";
}

}  // namespace nanhunt
