// The page's text. Its style, its scripts and what they draw are in page/.
#include "finding/profile.h"
#include "finding/wording.h"
#include "report/escape.h"
#include "report/formats.h"
#include "report/page/page_data.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

#include "page_assets.inc"

constexpr size_t kStopsAtEachEnd = 3;

// Two hex digits are a byte, so three are two digits of base 64.
std::string base64_of_sha256(std::string_view hex) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const std::string padded = std::string(hex) + "00";
  std::string text;
  for (size_t at = 0; at < padded.size(); at += 3) {
    const size_t bits = std::stoul(padded.substr(at, 3), nullptr, 16);
    text += {kDigits[bits / 64], kDigits[bits % 64]};
  }
  text.back() = '=';
  return text;
}

std::string element(const char* tag, const char* style, std::string_view text) {
  const std::string attribute = *style == '\0' ? "" : cat(" class=\"", style, "\"");
  return cat("<", tag, attribute, ">", markup_text(text), "</", tag, ">");
}

void write_excerpt(std::ostream& out, const Related& excerpt, const SourceRoot& sources) {
  const Frame& frame = excerpt.frame;
  const std::string_view code = frame.code;
  const auto [begin, end] = call_span(frame);
  const size_t indent = std::min(code.size() - bare_code(frame).size(), begin);
  out << "<div class=\"excerpt" << (excerpt.role.empty() ? " primary" : "") << "\">"
      << element("div", "place", place_of(frame, sources)) << "<pre>"
      << markup_text(code.substr(indent, begin - indent))
      << element("mark", "", code.substr(begin, end - begin)) << markup_text(code.substr(end))
      << "</pre>" << element("div", "label", excerpt.label) << "</div>\n";
}

void write_stop(std::ostream& out, const OpSummary& op, const char* style) {
  out << "<li class=\"" << style << "\"><a href=\"#ops\" data-op=\"" << op.index << "\">"
      << element("b", "", op.name)
      << element("span", "", op.location ? short_place(*op.location) : "")
      << element("span", "", op.scope)
      << element("span", "", cat(name_in(kPhaseNames, op.phase), ", ", to_string(op.counts)))
      << "</a></li>\n";
}

void write_path(std::ostream& out, const Finding& finding) {
  std::vector<OpSummary> path = finding.path;
  if (path.empty() && finding.op) {
    path.push_back(*finding.op);
  }
  out << "<h3>From birth to symptom</h3>\n<ol class=\"path\">\n";
  if (!finding.tensor.empty()) {
    out << "<li class=\"birth\"><div>" << element("b", "", finding.tensor)
        << "<span>input</span></div></li>\n";
  }
  const bool long_way = path.size() > 2 * kStopsAtEachEnd;
  for (size_t stop = 0; stop < path.size(); ++stop) {
    if (long_way && stop == kStopsAtEachEnd) {
      const size_t last = path.size() - kStopsAtEachEnd + 1;
      out << "<li class=\"gap\">" << element("div", "", cat(last - stop, " more ops")) << "</li>\n";
      stop = last;
    }
    write_stop(out, path[stop], stop == 0 && finding.tensor.empty() ? "birth" : "");
  }
  out << "<li class=\"symptom\">" << element("div", "", finding.symptom) << "</li>\n</ol>\n";
}

void write_finding(std::ostream& out, const Finding& finding, size_t index,
                   const SourceRoot& sources) {
  out << "<section class=\"finding\">\n<h2>" << element("code", "cause", finding.cause) << ' '
      << markup_text(finding.headline) << "</h2>\n<div class=\"columns\"><div>\n";
  for (const Related& excerpt : excerpts_of(finding)) {
    write_excerpt(out, excerpt, sources);
  }
  out << "<div class=\"fix" << (finding.fix.verified.holds == true ? " verified" : "") << "\">"
      << element("b", "", finding.fix.summary) << element("div", "", status_of(finding.fix));
  if (finding.advice != finding.fix.summary) {
    out << element("div", "muted", finding.advice);
  }
  out << "</div>\n</div><div>\n<dl>\n";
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
      out << ' ' << element("span", "muted", place_of(*warning.op->location, sources));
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
<section>
<h2>Earlier steps</h2>
<div class="columns" id="history"></div>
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
  const std::string verdict = name_in(kVerdictNames, report.verdict);
  out << "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
      << "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
      << "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; "
      << "style-src 'unsafe-inline'; script-src 'sha256-" << base64_of_sha256(kScriptSha256)
      << "'\">\n"
      << element("title", "",
                 "nanhunt: " + (report.findings.empty() ? verdict : report.findings[0].cause))
      << "\n<style>\n"
      << kStyle << "</style>\n</head>\n<body>\n<header>" << element("h1", "", job_of(report))
      << "<span class=\"verdict " << verdict << "\">" << verdict << "</span>"
      << element("span", "", conclusion_of(report)) << "</header>\n<main>\n";
  for (size_t index = 0; index < report.findings.size(); ++index) {
    write_finding(out, report.findings[index], index, context.sources);
  }
  write_remarks(out, report, context.sources);
  if (report.profile) {
    out << kStepSections
        << "<noscript><p>The plots and the op table need JavaScript.</p></noscript>\n";
  }
  out << "</main>\n" << element("footer", "muted", "nanhunt " + context.version) << '\n';
  if (report.profile) {
    out << "<script type=\"application/json\" id=\"data\">" << page_data(report) << "</script>\n"
        << "<script>" << kScript << "</script>\n";
  }
  out << "</body>\n</html>\n";
}

}  // namespace nanhunt
