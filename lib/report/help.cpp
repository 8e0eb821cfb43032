#include "report/help.h"

#include <sstream>

#include "report/sentences.h"

namespace nanhunt {
namespace {

std::string outcome_of(const Fix& fix, const std::string& verified) {
  if (!fix.verified.holds) {
    return "not verified: " + fix.verified.reason;
  }
  return (*fix.verified.holds ? verified : "not enough") + ": " + fix.effect;
}

Help help_of(Help::Kind kind, const Fix& fix, const std::string& verified) {
  return {kind, fix.summary, outcome_of(fix, verified), fix.location, fix.patch};
}

}  // namespace

std::vector<Help> help_for(const Finding& finding) {
  if (finding.is_difference) {
    return {};
  }
  const Fix& fix = finding.fix;
  // The remedies of a spike and for a compiler are known, though no replay can try them.
  const bool is_known =
      finding.spike || (finding.origin && finding.origin->kind == OriginKind::Compiler);
  const auto kind = fix.verified.holds == true ? Help::Kind::Cure
                    : is_known                 ? Help::Kind::Advice
                                               : Help::Kind::NoCure;
  std::vector<Help> all = {help_of(kind, fix, "verified by replay")};
  bool has_more_advice = !finding.advice.empty() && finding.advice != fix.summary;
  // A change that failed on replay must not be the first thing that the reader tries.
  if (fix.verified.holds == false && has_more_advice) {
    all = {{kind, finding.advice, "tried, and not enough: " + fix.summary + "; " + fix.effect}};
    has_more_advice = false;
  }
  if (finding.stopgap) {
    all.push_back(help_of(Help::Kind::Stopgap, *finding.stopgap,
                          "it gets this step through, but may only hide the fault"));
  }
  if (has_more_advice) {
    all.push_back({Help::Kind::Advice, finding.advice});
  }
  return all;
}

std::string title_of(const Help& help) {
  constexpr std::array<std::string_view, 4> kTitles = {"Fix", "No cure is known", "Stopgap",
                                                       "Advice"};
  return name_in(kTitles, help.kind);
}

std::string describe(const Help& help, const SourceRoot& sources) {
  const std::string place = help.location ? "at " + file_and_line(*help.location, sources) : "";
  const std::string aside =
      place + (place.empty() || help.status.empty() ? "" : "; ") + help.status;
  return help.text + (aside.empty() ? "" : " (" + aside + ")");
}

std::vector<ChangedLine> changed_lines(const std::string& patch) {
  std::vector<ChangedLine> changed;
  std::istringstream lines(patch.substr(std::min(patch.find("\n@@ "), patch.size())));
  int64_t before = 0;
  int64_t after = 0;
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with('\r')) {
      line.pop_back();
    }
    if (line.starts_with("@@ -")) {  // As in "@@ -9,7 +9,8 @@".
      before = std::stoll(line.substr(line.find('-') + 1));
      after = std::stoll(line.substr(line.find('+') + 1));
    } else if (line.starts_with('-')) {
      changed.push_back({before++, false, line.substr(1)});
    } else if (line.starts_with('+')) {
      changed.push_back({after++, true, line.substr(1)});
    } else if (line.starts_with(' ')) {
      ++before;
      ++after;
    }
  }
  return changed;
}

}  // namespace nanhunt
