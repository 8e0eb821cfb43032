// A fix's edits as a unified diff. docs/patches.md says when there is one.
#pragma once

#include "finding/finding.h"
#include "report/source_root.h"

namespace nanhunt {

// Writes `patch` for each verified fix whose files have not changed since they were recorded, and
// takes the edits from every other.
void add_patches(Report& report, const SourceRoot& sources);

// What an edit replaces, in the fewest characters. Columns count characters, and both begin at 1.
struct Replacement {
  int64_t line = 0;
  int64_t column = 0;
  int64_t end_line = 0;
  int64_t end_column = 0;
  std::string text;
};
Replacement replacement_of(const SourceEdit& edit);

}  // namespace nanhunt
