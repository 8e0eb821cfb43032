#include <algorithm>
#include <map>

#include "finding/wording.h"
#include "report/escape.h"
#include "report/formats.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

// GitHub keeps so many annotations of one level for each step.
constexpr int64_t kShownPerLevel = 10;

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

struct Annotation {
  std::string level;
  std::string position;
  std::string title;
  std::vector<std::string> lines;
};

void write(std::ostream& out, const Annotation& annotation) {
  out << "::" << annotation.level << ' ' << annotation.position
      << "title=" << as_property("nanhunt: " + annotation.title) << "::";
  for (const std::string& line : annotation.lines) {
    out << (&line == annotation.lines.data() ? "" : "%0A") << as_data(line);
  }
  out << '\n';
}

std::vector<Annotation> annotations_of(const Report& report, const SourceRoot& sources) {
  std::vector<Annotation> annotations;
  for (const Finding& finding : report.findings) {
    annotations.push_back({level_of(finding), position_of(finding.location, sources), finding.cause,
                           message_lines(finding, sources)});
    // The line to look at is marked too, as the birth may be in another file.
    if (const std::optional<Origin>& origin = finding.origin) {
      const std::string position = position_of(origin->location, sources);
      if (!position.empty()) {
        const std::string title = cat(title_of(*origin), " of ", finding.cause);
        annotations.push_back({"notice", position, title, {describe(*origin)}});
      }
    }
  }
  for (const Warning& warning : report.warnings) {
    const std::optional<Frame> frame = warning.op ? warning.op->location : std::nullopt;
    annotations.push_back(
        {"warning", position_of(frame, sources), warning.cause, {warning.message}});
  }
  if (report.verdict == Verdict::Inconclusive) {
    std::vector<std::string> lines = {conclusion_of(report)};
    lines.insert(lines.end(), report.notes.begin(), report.notes.end());
    annotations.push_back({"error", "", "inconclusive", lines});
  }
  return annotations;
}

}  // namespace

void write_github(std::ostream& out, const Report& report, const ReportContext& context) {
  const std::vector<Annotation> annotations = annotations_of(report, context.sources);
  std::map<std::string, int64_t> written;
  for (const Annotation& annotation : annotations) {
    if (++written[annotation.level] == kShownPerLevel) {
      const int64_t total = std::ranges::count(annotations, annotation.level, &Annotation::level);
      if (total > kShownPerLevel) {
        const std::string text = cat("GitHub shows no more. The other ", total - kShownPerLevel + 1,
                                     " are in the step's log.");
        write(out, {annotation.level, "", cat(total, " ", annotation.level, "s"), {text}});
      }
    }
    write(out, annotation);
  }
  if (report.verdict != Verdict::Inconclusive) {
    for (const std::string& note : report.notes) {
      out << "note: " << printable(note) << '\n';
    }
  }
  out << verdict_of(report) << ": " << printable(conclusion_of(report)) << '\n';
}

}  // namespace nanhunt
