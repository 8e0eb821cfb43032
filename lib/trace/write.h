// Writing trace files.
#pragma once

#include "graph/trace.h"

namespace nanhunt {

// Throws Error unless the path ends in .h5 or .json, which chooses the form.
void require_trace_suffix(const std::string& path);

// The file appears whole or not at all. Throws Error.
void write_trace(const Trace& trace, const std::string& path);

}  // namespace nanhunt
