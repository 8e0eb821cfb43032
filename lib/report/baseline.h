// A file of the traps that are known and accepted.
#pragma once

#include <set>

#include "finding/finding.h"
#include "report/source_root.h"

namespace nanhunt {

// The fingerprints in a baseline, or in the JSON report of an audit. Throws Error.
std::set<std::string> read_baseline(const std::string& path);

// Lists all the report's traps. Throws Error.
void write_baseline(const std::string& path, const Report& report, const SourceRoot& sources);

// Moves the known traps from `findings` to `accepted`. They need their fingerprints.
void accept_known(const std::set<std::string>& known, Report& report);

}  // namespace nanhunt
