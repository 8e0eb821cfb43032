// The files that a command is told to read and to write.
#pragma once

#include <string>

namespace nanhunt {

// The one trace that an optional TRACE argument means.
std::string choose_trace(const std::string& argument);
// Throws Error for a file that cannot be written, or that is a trace, a run log or a checkpoint.
void require_writable(const std::string& path);

}  // namespace nanhunt
