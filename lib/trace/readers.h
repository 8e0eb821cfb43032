// The readers of the text form and the HDF5 form. Their error messages lack the file's name, which
// read.cpp puts in front.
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
