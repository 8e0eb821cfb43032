#include "finding/wording.h"
#include "report/escape.h"
#include "report/formats.h"
#include "report/help.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

// Nothing in a fenced block is markup, and only a fence as long as its own can end it.
void write_fenced(std::ostream& out, const char* language, const std::string& lines) {
  std::string fence = "```";
  while (lines.find(fence) != std::string::npos) {
    fence += fence;
  }
  out << fence << language << '\n' << lines << fence << "\n\n";
}

void write_code_block(std::ostream& out, const SourceExcerpt& excerpt, const SourceRoot& sources) {
  out << "At " << markdown_text(file_and_line(excerpt.frame, sources) + ": " + excerpt.label)
      << "\n\n";
  const std::string code = printable(bare_code(excerpt.frame));
  if (!code.empty()) {
    write_fenced(out, "python", cat(excerpt.frame.line, "  ", code, "\n"));
  }
}

void write_help_paragraph(std::ostream& out, const Help& help, const SourceRoot& sources) {
  out << "**" << title_of(help) << ":** " << markdown_text(describe(help, sources)) << "\n\n";
  std::string diff;
  for (const ChangedLine& line : changed_lines(help.patch)) {
    diff += cat(line.is_added ? "+" : "-", printable(line.code), "\n");
  }
  if (!diff.empty()) {
    write_fenced(out, "diff", diff);
  }
}

void write_finding(std::ostream& out, const Finding& finding, const SourceRoot& sources) {
  out << "### `" << finding.cause << "`: " << markdown_text(finding.headline) << "\n\n";
  for (const SourceExcerpt& excerpt : excerpts_of(finding)) {
    write_code_block(out, excerpt, sources);
  }
  for (const Fact& fact : facts_of(finding)) {
    out << "- **" << fact.name << ":** " << markdown_text(fact.text) << '\n';
  }
  out << '\n';
  for (const Help& help : help_for(finding)) {
    write_help_paragraph(out, help, sources);
  }
  if (!finding.is_difference) {
    out << "For more on this cause, run `nanhunt explain " << finding.cause << "`.\n\n";
  }
}

}  // namespace

void write_markdown(std::ostream& out, const Report& report, const ReportContext& context) {
  out << "## " << job_of(report) << "\n\n**" << verdict_of(report) << ":** "
      << markdown_text(conclusion_of(report)) << "\n\n";
  for (const Finding& finding : report.findings) {
    write_finding(out, finding, context.sources);
  }
  for (const Warning& warning : report.warnings) {
    const bool placed = warning.op && warning.op->location;
    const std::string place =
        placed ? " (" + file_and_line(*warning.op->location, context.sources) + ")" : "";
    out << "**Warning, `" << warning.cause << "`:** " << markdown_text(warning.message + place)
        << "\n\n";
  }
  for (const std::string& note : report.notes) {
    out << "**Note:** " << markdown_text(note) << "\n\n";
  }
}

}  // namespace nanhunt
