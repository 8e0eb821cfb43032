#include "report/formats.h"

#include <array>

#include "report/diff.h"
#include "report/json.h"

namespace nanhunt {
namespace {

void as_text(std::ostream& out, const Report& report, const ReportContext& context) {
  Terminal terminal(out, context.color);
  write_text(terminal, report, context.verbosity);
}

void as_text(std::ostream& out, const HistoryReport& report, const ReportContext& context) {
  Terminal terminal(out, context.color);
  write_text(terminal, report, context.columns);
}

void as_text(std::ostream& out, const Listing& listing, const ReportContext& context) {
  Terminal terminal(out, context.color);
  std::visit([&](const auto& result) { write_text(terminal, result); }, listing);
}

template <typename Result>
void as_json(std::ostream& out, const Result& result, const ReportContext& /*context*/) {
  write_json(out, result);
}

void listing_as_json(std::ostream& out, const Listing& listing, const ReportContext& /*context*/) {
  std::visit([&](const auto& result) { write_json(out, result); }, listing);
}

// Prints the first difference of two runs as a finding.
template <Printer<Report> kPrint>
void as_finding(std::ostream& out, const RunDiff& diff, const ReportContext& context) {
  ReportContext for_diff = context;
  for_diff.page_for = page_for_difference;
  kPrint(out, as_report(diff), for_diff);
}

constexpr Format format_for(std::string_view name, Printer<Report> report,
                            Printer<RunDiff> diff = nullptr,
                            Printer<HistoryReport> history = nullptr,
                            Printer<Listing> listing = nullptr) {
  return {name, {report, diff, history, listing}};
}

constexpr Format with_profile(Format format) {
  format.needs_profile = true;
  return format;
}

constexpr std::array kFormats = {
    format_for("text", as_text, as_finding<as_text>, as_text, as_text),
    format_for("json", as_json, as_json, as_json, listing_as_json),
    format_for("junit", write_junit, as_finding<write_junit>),
    format_for("sarif", write_sarif, as_finding<write_sarif>),
    format_for("github", write_github, as_finding<write_github>),
    format_for("markdown", write_markdown, as_finding<write_markdown>),
    with_profile(format_for("html", write_html, write_html, write_html)),
    format_for("patch", write_patch),
};

}  // namespace

std::span<const Format> all_formats() {
  return kFormats;
}

}  // namespace nanhunt
