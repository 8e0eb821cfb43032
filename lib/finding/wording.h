// Small pieces of the sentences in reports.
#pragma once

#include <string>
#include <vector>

#include "finding/replay_report.h"
#include "graph/trace.h"
#include "tensor/error.h"

namespace nanhunt {

// Short, but never rounded to a whole number that it is not: 1.0000001 must not read as 1.
std::string number(double value);
std::string number(std::complex<double> value);
// As in "1.55 GB".
std::string in_bytes(int64_t bytes);
// As in "1 row" and "3 rows".
std::string counted(int64_t count, const std::string& noun);
// As in "a, b and c". Beyond `most` items, the rest are counted.
std::string listed(const std::vector<std::string>& items, size_t most = 8);
// As in "row 4" and "rows 4 and 7".
std::string numbered(const std::string& noun, const std::vector<int64_t>& numbers);
// As in "2 NaN, 1 -Inf", or "finite".
std::string to_string(const Counts& counts);
// As in "train.py:31".
std::string short_location(const Frame& frame);
// The library's line that the frame leads to, or else the frame itself.
const Frame& innermost(const Frame& frame);
std::string describe(const Disagreement& disagreement);
// As in "the gradient norm".
std::string measure_of(const Spike& spike);
// As in "the loss jumped to 4.2, from about 0.6".
std::string describe(const Spike& spike);

// `value` says which result to describe; by default the first.
OpSummary summarize(const Trace& trace, int op, const Counts& counts = {}, int value = kNone);
OpTally tally_ops(const Trace& trace);
// With the path, the step and the tally of ops filled in.
Report report_on(const Trace& trace);
// As in "aten.log (train.py:31)".
std::string op_and_location(const Trace& trace, int op);
// The input that names a leaf, or null.
const Input* input_of(const Trace& trace, int value);

}  // namespace nanhunt
