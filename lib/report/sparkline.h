// A curve as one line of bars.
#pragma once

#include "graph/curve.h"

namespace nanhunt {

// Shares out some steps among the columns of a line.
class StepColumns {
 public:
  StepColumns(int64_t first, int64_t last, int64_t most);

  int64_t first() const { return first_; }
  int64_t last() const { return last_; }
  int64_t count() const { return count_; }
  int64_t column_of(int64_t step) const;

 private:
  int64_t first_;
  int64_t last_;
  int64_t count_;
};

bool needs_log_scale(const Extremes& range);

// A bar is the highest value in its column, and `!` stands for NaN or Inf. Curves that are given
// the same `range` can be compared.
std::string sparkline(const Curve& curve, const StepColumns& columns, const Extremes& range);

}  // namespace nanhunt
