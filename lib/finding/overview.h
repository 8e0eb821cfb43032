// What `show` and `reduce` have to say about a trace and its parts.
#pragma once

#include "finding/finding.h"

namespace nanhunt {

struct TensorGroup {
  std::string role;
  int count = 0;
  int64_t bytes = 0;
};

struct NamedTensor {
  std::string name;
  std::string role;
  TensorType type;
  std::optional<Counts> counts;
};

struct TraceOverview {
  std::string trace;
  Summary summary;
  OpTally ops;
  std::map<Phase, int> ops_by_phase;
  std::vector<TensorGroup> stored;  // Leaves by role, then pins and opaque results.
  std::vector<NamedTensor> inputs;
  std::vector<NamedTensor> outputs;  // With their recorded counts.
  std::optional<OpSummary> first_bad_op;
  std::string raised;
  int history_steps = 0;
  std::vector<std::string> source_files;  // Every path that the trace names.
  int source_lines = 0;                   // Those whose text it holds.
};

struct TensorDetail {
  std::string origin;  // An input's name, or the op that made it.
  TensorType type;
  std::optional<Counts> counts;  // Empty, like the rest, where the replay did not get that far.
  std::optional<Counts> recorded;
  std::optional<std::pair<double, double>> range;  // Of the finite elements.
  std::vector<double> first_values;
  std::vector<std::pair<Shape, double>> first_bad;
};

struct OpDetail {
  std::string trace;
  OpSummary op;
  int op_total = 0;
  std::string kind;
  std::string arguments;
  Shape iteration;
  std::optional<OpSummary> forward;
  std::vector<Frame> stack;
  std::vector<TensorDetail> operands;
  std::vector<TensorDetail> results;
  std::vector<std::string> primitives;
};

struct OpList {
  std::string trace;
  int op_total = 0;
  bool replayed = false;  // Whether the counts are a replay's rather than the recording's.
  std::vector<OpSummary> ops;
};

struct ScopeCount {
  std::string scope;
  int ops = 0;
  int bad_ops = 0;
};

struct ScopeList {
  std::string trace;
  std::vector<ScopeCount> scopes;  // In the order of their first ops.
};

struct TensorValues {
  std::string trace;
  std::string name;
  TensorDetail detail;
  std::vector<std::complex<double>> values;  // The first of them, in row-major order.
  std::string saved;                         // The file that has them all instead, if any.
};

struct Reduction {
  TraceOverview before;
  TraceOverview after;
  int64_t bytes_before = 0;
  int64_t bytes_after = 0;
  std::string cause;  // Empty where the trace was only copied.
  std::optional<OpSummary> op_before;
  std::optional<OpSummary> op_after;
  bool has_real_values = true;  // Else sums were shortened, or an input repeats one element.
  std::vector<std::string> notes;
};

}  // namespace nanhunt
