// The readers of the two forms. Their errors continue a sentence about the file.
#pragma once

#include "graph/trace.h"
#include "trace/mapped_file.h"
#include "trace/read.h"

namespace nanhunt {

// Both leave validation to the caller.
Trace read_text_form(std::string_view text);
Trace read_hdf5_form(const MappedFile& file);

Summary read_hdf5_summary(const MappedFile& file);

}  // namespace nanhunt
