// The page of two runs. page/diff.js draws the error along the step.
#include "finding/wording.h"
#include "report/diff.h"
#include "report/formats.h"
#include "report/json_writing.h"
#include "report/page/frame.h"
#include "report/sentences.h"

namespace nanhunt {
namespace {

void write_side(std::ostream& out, const RunDiff& diff, const DifferenceSide& own, size_t side,
                const SourceRoot& sources) {
  out << "<div class=\"side\">"
      << element("h3", "", cat(kSideNames[side], ": ", diff.traces[side]));
  if (own.op && own.op->location) {
    const Frame& frame = *own.op->location;
    const bool is_in_library = frame.library && !frame.library->code.empty();
    if (is_in_library) {
      write_excerpt(out, {SourceExcerpt::Role::Related, frame, "leads to the library's line below"},
                    sources);
    }
    write_excerpt(out,
                  {SourceExcerpt::Role::Birth, is_in_library ? *frame.library : frame, own.label},
                  sources);
  } else {
    out << element("p", "", own.label);
  }
  if (own.op) {
    out << element("div", "muted",
                   cat("op ", own.op->index, ", ", name_in(kPhaseNames, own.op->phase),
                       own.op->scope.empty() ? "" : ", " + own.op->scope));
  }
  out << "</div>\n";
}

void write_first_difference(std::ostream& out, const RunDiff& diff, const FirstDifference& first,
                            const SourceRoot& sources) {
  out << "<section class=\"finding\">\n<h2>"
      << element("code", "cause", name_in(kDifferenceKindNames, first.kind)) << ' '
      << markup_text(first.headline) << "</h2>\n<div class=\"columns\">\n";
  for (const size_t side : kSides) {
    write_side(out, diff, first.sides[side], side, sources);
  }
  out << "</div>\n";
  for (const std::string& note : first.notes) {
    out << element("p", "", note) << '\n';
  }
  out << element("p", "", proof_of_difference(first.confirmed)) << "</section>\n";
}

void write_aligned_ops(std::ostream& out, const RunDiff& diff) {
  out << "<section>\n"
      << element("h2", "", cat("The error along step ", diff.steps.back().step))
      << "<figure id=\"errors\"></figure>\n<div id=\"aligned\" tabindex=\"0\"><table>\n"
      << "<thead><tr><th>A</th><th>Line</th><th>B</th><th>Line</th><th>Error</th></tr></"
         "thead>\n<tbody>\n";
  for (const AlignedOps& row : diff.ops) {
    out << (row.is_first_difference ? "<tr class=\"first\">" : "<tr>");
    for (const std::optional<OpSummary>& op : row.ops) {
      out << element("td", "",
                     op ? cat(op->index, " ", op->name, op->type ? " " + to_string(*op->type) : "")
                        : "")
          << element("td", "", op && op->location ? short_location(*op->location) : "");
    }
    out << element("td", "", row.error ? number(*row.error) : "") << "</tr>\n";
  }
  out << "</tbody></table></div>\n</section>\n";
}

std::string errors_json(const RunDiff& diff) {
  Json rows = Json::array();
  for (const AlignedOps& row : diff.ops) {
    const OpSummary op = row.ops[kA].value_or(row.ops[kB].value_or(OpSummary{}));
    rows.push_back({{"error", row.error ? Json(*row.error) : Json()},
                    {"phase", name_in(kPhaseNames, op.phase)},
                    {"first", row.is_first_difference}});
  }
  return dump_json({{"errors", rows}}, -1);
}

}  // namespace

void write_html(std::ostream& out, const RunDiff& diff, const ReportContext& context) {
  const std::string verdict = name_in(kDiffVerdictNames, diff.verdict);
  write_page_start(out, verdict);
  write_header(out, "nanhunt diff", verdict, conclusion_of(diff));
  if (diff.first) {
    write_first_difference(out, diff, *diff.first, context.sources);
  }
  if (!diff.ops.empty()) {
    write_aligned_ops(out, diff);
  }
  for (const std::string& note : diff.notes) {
    out << element("p", "muted", note) << '\n';
  }
  write_page_end(out, context.version, diff.ops.empty() ? "" : errors_json(diff));
}

}  // namespace nanhunt
