// The page's text. Its style, its scripts and what they draw are in page/.
#include <algorithm>

#include "finding/profile.h"
#include "finding/wording.h"
#include "report/escape.h"
#include "report/formats.h"
#include "report/help.h"
#include "report/html_history.h"
#include "report/page/frame.h"
#include "report/page/page_data.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

constexpr size_t kBoxesAtEachEnd = 3;

void write_help_box(std::ostream& out, const Help& help, const SourceRoot& sources) {
  constexpr std::array<std::string_view, 4> kStyles = {"fix verified", "fix", "stopgap", "advice"};
  out << "<div class=\"help " << name_in(kStyles, help.kind) << "\">"
      << element("b", "", title_of(help) + ":") << ' ' << markup_text(help.text);
  if (help.location) {
    out << element("div", "place", file_and_line(*help.location, sources));
  }
  if (const std::vector<ChangedLine> changed = changed_lines(help.patch); !changed.empty()) {
    out << "<pre>";
    for (const ChangedLine& line : changed) {
      out << element(line.is_added ? "ins" : "del", "",
                     cat(line.number, line.is_added ? " + " : " - ", line.code));
    }
    out << "</pre>";
  }
  out << element("div", "muted", help.status) << "</div>\n";
}

// A box on the way from the origin to the symptom.
struct PathBox {
  const OpSummary* op = nullptr;  // Null for an input, a state or a setting.
  std::string name;
  std::string value;
};

// `role` is that of the first box of a segment, and else empty.
void write_box(std::ostream& out, const PathBox& box, const std::string& role, const char* style) {
  const OpSummary* op = box.op;
  out << "<li class=\"" << style << "\">"
      << (op != nullptr ? cat("<a href=\"#ops\" data-op=\"", op->index, "\">") : "<div>")
      << element("i", "", role) << element("b", "", box.name);
  if (op != nullptr) {
    out << element("span", "", op->location ? short_location(*op->location) : "")
        << element("span", "", op->scope);
  }
  out << element("span", "", box.value) << (op != nullptr ? "</a>" : "</div>") << "</li>\n";
}

// Of a long segment, only the two ends.
void write_segment(std::ostream& out, const std::vector<PathBox>& boxes, const std::string& role,
                   const char* first_style, const char* style) {
  for (size_t at = 0; at < boxes.size(); ++at) {
    if (boxes.size() > 2 * kBoxesAtEachEnd && at == kBoxesAtEachEnd) {
      const size_t last = boxes.size() - kBoxesAtEachEnd + 1;
      out << "<li class=\"gap\">" << element("div", "", cat(last - at, " more ops")) << "</li>\n";
      at = last;
    }
    write_box(out, boxes[at], at == 0 ? role : "", at == 0 ? first_style : style);
  }
}

std::vector<PathBox> boxes_before_birth(const Origin& origin) {
  std::vector<PathBox> boxes;
  if (is_leaf(origin) || origin.path.empty()) {
    boxes.push_back({nullptr, origin.name, origin.value ? number(*origin.value) : ""});
  }
  for (const auto& [op, value] : origin.path) {
    boxes.push_back({&op, op.name, number(value)});
  }
  return boxes;
}

std::vector<PathBox> boxes_from_birth(const Finding& finding) {
  std::vector<PathBox> boxes;
  const auto add = [&](const OpSummary& op) {
    boxes.push_back(
        {&op, op.name, cat(name_in(kPhaseNames, op.phase), ", ", to_string(op.counts))});
  };
  if (!finding.tensor.empty()) {
    boxes.push_back({nullptr, finding.tensor, "input"});
  }
  if (finding.path.empty() && finding.op) {
    add(*finding.op);
  }
  std::ranges::for_each(finding.path, add);
  return boxes;
}

void write_path(std::ostream& out, const Finding& finding) {
  if (finding.spike) {
    return;
  }
  out << "<h3>From " << (finding.origin ? "origin" : "birth")
      << " to symptom</h3>\n<ol class=\"path\">\n";
  if (const std::optional<Origin>& origin = finding.origin) {
    write_segment(out, boxes_before_birth(*origin), title_of(*origin), "origin", "wrong");
  }
  write_segment(out, boxes_from_birth(finding), "birth", "birth", "spread");
  out << "<li class=\"symptom\">" << element("div", "", finding.symptom) << "</li>\n</ol>\n";
}

void write_finding(std::ostream& out, const Finding& finding, size_t index,
                   const SourceRoot& sources) {
  out << "<section class=\"finding\">\n<h2>" << element("code", "cause", finding.cause) << ' '
      << markup_text(finding.headline) << "</h2>\n<div class=\"columns\"><div>\n";
  for (const SourceExcerpt& excerpt : excerpts_of(finding)) {
    write_excerpt(out, excerpt, sources);
  }
  for (const Help& help : help_for(finding)) {
    write_help_box(out, help, sources);
  }
  out << "</div><div>\n<dl>\n";
  for (const Fact& fact : facts_of(finding)) {
    out << element("dt", "", fact.name) << element("dd", "", fact.text) << '\n';
  }
  out << "</dl>\n";
  if (const auto& map = finding.bad_elements) {
    out << "<figure data-map=\"" << index << "\">"
        << element("figcaption", "",
                   cat("Bad elements in ", map->subject, ", ", to_string(map->shape)))
        << "</figure>\n";
  }
  out << "</div></div>\n";
  write_path(out, finding);
  out << "</section>\n";
}

void write_remarks(std::ostream& out, const Report& report, const SourceRoot& sources) {
  if (report.warnings.empty() && report.notes.empty()) {
    return;
  }
  out << "<section>\n<h2>Warnings and notes</h2>\n";
  for (const Warning& warning : report.warnings) {
    out << "<p>" << element("code", "cause", warning.cause) << ' ' << markup_text(warning.message);
    if (warning.op && warning.op->location) {
      out << ' ' << element("span", "muted", file_and_line(*warning.op->location, sources));
    }
    out << "</p>\n";
  }
  for (const std::string& note : report.notes) {
    out << element("p", "", note) << '\n';
  }
  out << "</section>\n";
}

constexpr std::string_view kStepSections = R"(<section>
<h2>The largest magnitude in each op, against its type's limit</h2>
<figure id="magnitudes"></figure>
</section>
<section id="ops">
<h2>Ops</h2>
<div class="tools">
<input id="search" type="search" aria-label="Search the ops" placeholder="Search by number, name, phase, type, scope or line">
<label><input id="only-bad" type="checkbox"> Only with NaN or Inf</label>
<span id="matches" class="muted" aria-live="polite"></span>
</div>
<div role="table" aria-label="Ops"><div id="op-head"></div>
<div id="op-window" tabindex="0"><div id="op-space"><div id="op-rows" role="rowgroup"></div></div></div>
</div>
</section>
)";

}  // namespace

void write_html(std::ostream& out, const Report& report, const ReportContext& context) {
  const std::string verdict = verdict_of(report);
  write_page_start(out, report.findings.empty() ? verdict : report.findings[0].cause);
  write_header(out, job_of(report), verdict, conclusion_of(report));
  for (size_t index = 0; index < report.findings.size(); ++index) {
    write_finding(out, report.findings[index], index, context.sources);
  }
  write_remarks(out, report, context.sources);
  if (report.history && report.profile) {
    write_earlier_steps(out, *report.history);
  }
  if (report.profile) {
    out << kStepSections;
  }
  write_page_end(out, context.version, report.profile ? page_data(report) : "");
}

}  // namespace nanhunt
