// The formats that only findings have. docs/ci.md describes them.
#pragma once

#include <span>

#include "report/json.h"
#include "report/source_root.h"

namespace nanhunt {

struct ReportContext {
  std::string version;
  SourceRoot sources;
  CausePage (*page_for)(std::string_view cause);
};

void write_junit(std::ostream& out, const Report& report, const ReportContext& context);
void write_sarif(std::ostream& out, const Report& report, const ReportContext& context);
void write_github(std::ostream& out, const Report& report, const ReportContext& context);
void write_markdown(std::ostream& out, const Report& report, const ReportContext& context);
void write_html(std::ostream& out, const Report& report, const ReportContext& context);
void write_html(std::ostream& out, const HistoryReport& report, const std::string& version);
void write_html(std::ostream& out, const RunDiff& diff, const ReportContext& context);
void write_patch(std::ostream& out, const Report& report, const ReportContext& context);

struct FindingFormat {
  std::string_view name;
  void (*write)(std::ostream&, const Report&, const ReportContext&);
};

inline std::span<const FindingFormat> finding_formats() {
  static constexpr auto kFormats = std::to_array<FindingFormat>({
      {"junit", write_junit},
      {"sarif", write_sarif},
      {"github", write_github},
      {"markdown", write_markdown},
      {"html", write_html},
      {"patch", write_patch},
  });
  return kFormats;
}

}  // namespace nanhunt
