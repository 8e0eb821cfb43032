#pragma once

#include "graph/statement.h"
#include "trace/json_fields.h"

namespace nanhunt {

// Throws Error unless the expressions form a tree whose spans lie inside each other.
Statement parse_statement(const Fields& fields);

}  // namespace nanhunt
