// Recognising a finding from one run to the next.
#pragma once

#include "finding/finding.h"

namespace nanhunt {

// A hash of the cause, the op's name, the file's name, the function and the line's text. Steps,
// values, line numbers and folders are left out, since they change while the fault does not.
// Baselines and code scanners store it, so its recipe is fixed.
std::string fingerprint_of(const std::string& cause, const std::string& subject,
                           const std::optional<Frame>& location);

// For each finding that has none. Equal lines of one function are told apart by their order.
void add_fingerprints(Report& report);

}  // namespace nanhunt
