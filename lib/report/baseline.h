// A file of the traps that are known and accepted.
#pragma once

#include <set>

#include "finding/finding.h"
#include "report/source_root.h"

namespace nanhunt {

// The fingerprints in a baseline, or in the JSON report of an audit. Throws Error.
std::set<std::string> read_baseline(const std::string& path);

// Lists all the report's traps, and gives their fingerprints. Throws Error.
std::set<std::string> write_baseline(const std::string& path, Report report,
                                     const SourceRoot& sources);

// Moves the known traps from `findings` to `accepted`.
void accept_known(const std::set<std::string>& known, Report& report);

}  // namespace nanhunt
