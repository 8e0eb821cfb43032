// One step of each run, made ready to be compared.
#pragma once

#include "diff/constants.h"
#include "session/session.h"

namespace nanhunt {

// How many times further apart than their parameters two runs' other values are taken to be.
inline constexpr double kDriftAmplification = 30;

struct StepPair {
  StepPair(Both<std::shared_ptr<Session>> opened, Pairing paired);

  const Trace& trace(size_t side) const { return *traces[side]; }
  Backend& cpu() const { return sessions[kA]->backend(); }
  // Null for an op without a body.
  const WideBody* wide_body(size_t side, int op) const;
  // Empty if the trace does not hold it all.
  Tensor buffer_of_leaf(size_t side, int value) const;
  // Whether the two make a different number of backward passes, as gradient accumulation does.
  bool splits_batch() const { return loss_counts[kA] != loss_counts[kB]; }
  // How far the results of two right kernels may be apart, relative to their norm.
  double kernel_tolerance() const;

  Both<std::shared_ptr<Session>> sessions;
  Traces traces;
  Pairing pairing;
  Both<std::vector<WideBody>> bodies;
  Both<std::vector<bool>> matters;      // See values_that_matter().
  Both<std::vector<int>> first_reader;  // By value; kNone if no op reads it.
  Both<int64_t> loss_counts{};
  bool has_narrow_floats = false;  // TF32 counts too.

  // Set by compare_leaves(). B reads A's elements in place of its own in these.
  std::vector<Both<ValueRef>> shared_leaves;
  // A trace may hold 0 for what its step does not read. These of A's are filled in from B's.
  std::unordered_map<int, Tensor> completed_leaves;
  double drift = 0;  // How far apart their parameters are, relative to their norm.
};

// The value of an op that has results. The others are mostly what it saves for its gradient.
int largest_result(const Trace& trace, int op);

// The operands as the body takes them, from each value's whole buffer.
std::vector<Tensor> operands_for(Backend& cpu, const Trace& trace, int op, const Body& body,
                                 const std::function<Tensor(int value)>& buffer);

}  // namespace nanhunt
