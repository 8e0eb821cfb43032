// The table of output formats. docs/ci.md describes them.
#pragma once

#include <ostream>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>

#include "finding/run_diff.h"
#include "report/source_root.h"
#include "report/text.h"

namespace nanhunt {

struct ReportContext {
  std::string version;
  SourceRoot sources;
  CausePage (*page_for)(std::string_view cause);
  // These three are for the text.
  bool color = false;
  Verbosity verbosity = Verbosity::Brief;
  int64_t columns = 0;
};

// What `replay`, `show`, `reduce` and `explain` give.
using Listing = std::variant<ReplayReport, TraceOverview, OpDetail, OpList, ScopeList, TensorValues,
                             CheckpointScan, Reduction, CausePages>;

template <typename Result>
using Printer = void (*)(std::ostream&, const Result&, const ReportContext&);

struct Format {
  std::string_view name;
  // Null for a kind of result that the format cannot show.
  std::tuple<Printer<Report>, Printer<RunDiff>, Printer<HistoryReport>, Printer<Listing>> printers;
  bool needs_profile = false;  // It plots every op of the step.

  template <typename Result>
  Printer<Result> printer() const {
    return std::get<Printer<Result>>(printers);
  }
};

std::span<const Format> all_formats();

void write_junit(std::ostream& out, const Report& report, const ReportContext& context);
void write_sarif(std::ostream& out, const Report& report, const ReportContext& context);
void write_github(std::ostream& out, const Report& report, const ReportContext& context);
void write_markdown(std::ostream& out, const Report& report, const ReportContext& context);
void write_html(std::ostream& out, const Report& report, const ReportContext& context);
void write_html(std::ostream& out, const HistoryReport& report, const ReportContext& context);
void write_html(std::ostream& out, const RunDiff& diff, const ReportContext& context);
void write_patch(std::ostream& out, const Report& report, const ReportContext& context);

}  // namespace nanhunt
