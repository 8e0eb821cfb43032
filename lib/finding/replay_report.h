// What a plain replay saw.
#pragma once

#include "finding/comparison.h"

namespace nanhunt {

struct OutputSummary {
  std::string name;
  std::string role;
  TensorType type;
  Counts counts;
  bool excused = false;
};

struct Disagreement {
  std::optional<OpSummary> op;
  std::string subject;
  std::string recorded;
  std::string replayed;
};

struct ReplayReport {
  Verdict verdict = Verdict::Clean;
  std::string trace;
  int64_t step = 0;
  std::string device;
  OpTally ops;
  bool is_partial = false;  // The trace omits tensors, so only some of its ops ran.
  // The ops that a GPU left to the CPU, by what it lacks for them.
  std::map<std::string, int> host_ops;
  std::optional<double> loss;
  std::string symptom;  // Empty if there is none.
  int bad_op_total = 0;
  std::vector<OpSummary> bad_ops;  // The first of them.
  std::vector<OutputSummary> bad_outputs;
  int disagreement_total = 0;
  std::vector<Disagreement> disagreements;  // The first of them.
  std::optional<Comparison> comparison;
  std::vector<std::string> notes;

  bool reproduced() const { return disagreement_total == 0; }
};

}  // namespace nanhunt
