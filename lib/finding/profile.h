// The whole step at a glance: what the HTML page plots beside the findings.
#pragma once

#include "finding/finding.h"
#include "graph/trace.h"

namespace nanhunt {

// A tensor seen as a matrix whose columns are its last axis, shrunk to a grid of cells.
struct ElementMap {
  std::string subject;
  Shape shape;
  int64_t height = 0;
  int64_t width = 0;
  Mask cells;  // The Badness of all the elements in each, row by row.
};

struct ProfiledOp {
  int site = kNone;
  int type = kNone;
  std::optional<Counts> counts;  // Of the result that is worst, or else nearest to its limit.
};

struct StepProfile {
  std::vector<OpSummary> sites;  // Without a type or counts.
  std::vector<TensorType> types;
  std::vector<ProfiledOp> ops;
};

}  // namespace nanhunt
