// The summary of a trace, which can be read without its graph or tensors.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tensor/counts.h"
#include "tensor/dtype.h"

namespace nanhunt {

inline constexpr int kTraceFormat = 1;

struct RecordedSymptom {
  std::string kind;
  std::string name;
};

// A finite step at which a measure of the run left its usual level. docs/spikes.md has the rule.
struct Spike {
  std::string measure;  // "loss", "gradient_norm" or "learning_rate".
  bool is_climb = false;
  double value = 0;
  double usual = 0;
  int64_t since = 0;  // The last step at the usual level.
};

// One op of an exchange between ranks. The same group and order name it in each rank's trace.
struct Collective {
  int op = 0;
  std::string name;
  std::string group;
  int64_t order = 0;
  DType dtype = DType::Float32;
  bool sums = false;
  std::optional<Counts> sent;
  std::optional<Counts> received;

  bool is_same(const Collective& other) const {
    return order == other.order && group == other.group;
  }
  // NaN is always a fault. Inf is one only in a sum, since other collectives may pass on a mask.
  bool is_fault(const std::optional<Counts>& counts) const;
};

struct Summary {
  std::string run;
  double started = 0;
  int64_t step = 0;
  int64_t rank = 0;
  std::string framework;
  std::string framework_version;
  std::string device;
  std::string host;
  std::string recorder;
  std::optional<RecordedSymptom> symptom;
  std::optional<Spike> spike;  // With the symptom "spike".
  bool handled = false;        // The program went on after the symptom, with finite training.
  bool reduced = false;        // `nanhunt reduce` cut it from another trace.
  std::optional<int64_t> first_bad_op;
  std::vector<std::string> notes;

  int64_t world_size = 1;
  std::vector<Collective> collectives;
  // The ranks of each process group that is smaller than the world.
  std::map<std::string, std::vector<int64_t>> groups;
  // The trace lists its collectives, and holds no other op and no tensor.
  bool is_summary_only = false;

  const Collective* collective_at(int op) const;
  // False if this rank wrote its trace only because another rank failed.
  bool failed_itself() const;
  bool received_fault() const;
  // Whether the rank failed, or sent NaN or Inf, before it received any.
  bool failed_first() const;
};

}  // namespace nanhunt
