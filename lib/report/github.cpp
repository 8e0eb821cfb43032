#include "finding/wording.h"
#include "report/escape.h"
#include "report/formats.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

std::string as_data(std::string_view text) {
  return replace_all(printable(text), "%", "%25");
}

std::string as_property(std::string_view text) {
  return replace_all(replace_all(as_data(text), ":", "%3A"), ",", "%2C");
}

// GitHub can mark only the files of the repository.
std::string position_of(const std::optional<Frame>& frame, const SourceRoot& sources) {
  const std::optional<std::string> file = frame ? sources.relative(*frame) : std::nullopt;
  if (!frame || !file) {
    return "";
  }
  std::string position = cat("file=", as_property(*file), ",line=", frame->line, ",");
  if (frame->end > 0) {
    position += cat("col=", count_characters(frame->code.substr(0, frame->begin)) + 1,
                    ",endColumn=", count_characters(frame->code.substr(0, frame->end)), ",");
  }
  return position;
}

void annotate(std::ostream& out, const char* level, const std::string& position,
              const std::string& title, const std::vector<std::string>& lines) {
  out << "::" << level << ' ' << position << "title=" << as_property("nanhunt: " + title) << "::";
  for (const std::string& line : lines) {
    out << (&line == lines.data() ? "" : "%0A") << as_data(line);
  }
  out << '\n';
}

}  // namespace

void write_github(std::ostream& out, const Report& report, const ReportContext& context) {
  for (const Finding& finding : report.findings) {
    annotate(out, "error", position_of(finding.location, context.sources), finding.cause,
             message_lines(finding, context.sources));
    // The line to look at is marked too, as the birth may be in another file.
    if (const std::optional<Origin>& origin = finding.origin) {
      const std::string position = position_of(origin->location, context.sources);
      if (!position.empty()) {
        annotate(out, "notice", position, cat(title_of(*origin), " of ", finding.cause),
                 {describe(*origin)});
      }
    }
  }
  for (const Warning& warning : report.warnings) {
    const std::optional<Frame> frame = warning.op ? warning.op->location : std::nullopt;
    annotate(out, "warning", position_of(frame, context.sources), warning.cause, {warning.message});
  }
  if (report.verdict == Verdict::Inconclusive) {
    std::vector<std::string> lines = {conclusion_of(report)};
    lines.insert(lines.end(), report.notes.begin(), report.notes.end());
    annotate(out, "error", "", "inconclusive", lines);
  } else {
    for (const std::string& note : report.notes) {
      out << "note: " << printable(note) << '\n';
    }
  }
  out << name_in(kVerdictNames, report.verdict) << ": " << printable(conclusion_of(report)) << '\n';
}

}  // namespace nanhunt
