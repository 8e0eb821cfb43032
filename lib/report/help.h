// What a finding tells its reader to do, in the words that the formats share.
#pragma once

#include "finding/finding.h"
#include "report/source_root.h"

namespace nanhunt {

struct Help {
  enum class Kind : uint8_t { Cure, NoCure, Stopgap, Advice };
  Kind kind = Kind::Advice;
  std::string text;
  std::string status{};             // What a replay made of it.
  std::optional<Frame> location{};  // The line to change.
  std::string patch{};
};

// The fix, or what to look at if none is verified; then the stopgap and further advice, if any.
std::vector<Help> help_for(const Finding& finding);
// As in "Fix" and "Stopgap".
std::string title_of(const Help& help);
// Its text, place and status in one sentence.
std::string describe(const Help& help, const SourceRoot& sources);

struct ChangedLine {
  int64_t number = 0;  // In the file before the patch if it is removed, else in the file after.
  bool is_added = false;
  std::string code;
};
// The lines that a unified diff of one file removes and adds.
std::vector<ChangedLine> changed_lines(const std::string& patch);

}  // namespace nanhunt
