// Parsing the JSON that the HDF5 form and the text form share.
#pragma once

#include "graph/trace.h"
#include "trace/json_fields.h"

namespace nanhunt {

// The file is intact, but its format version is newer than this release reads.
class NewerFormat : public Error {
 public:
  using Error::Error;
};

Summary parse_summary(const Json& json);
Body parse_body(const Json& json);
std::optional<Counts> parse_recorded(const Fields& owner);
std::optional<Excerpt> parse_excerpt(const Fields& tensor);

// Adds an entry to trace.view_types.
int parse_view_type(const Fields& fields, DType dtype, Trace& trace);
// A view takes its type from its value, which must be in the trace already.
View parse_view(const Json& json, Trace& trace);

// The fields that ops refer to, apart from tensors: read these before the ops.
void parse_tables(const Fields& graph, Trace& trace);
// The fields that refer to ops and values: read these after the ops.
void parse_annotations(const Fields& graph, Trace& trace);

}  // namespace nanhunt
