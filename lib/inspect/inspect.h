// Looking into a trace.
#pragma once

#include "finding/overview.h"
#include "session/session.h"

namespace nanhunt {

TraceOverview overview_of(const Trace& trace);

// Replays what the op depends on, and no more. Throws Error if there is no such op.
OpDetail inspect_op(Session& session, int64_t op);

// An empty field lets every op pass.
struct OpFilter {
  std::string scope;
  std::string phase;
  std::string name;
  bool nonfinite = false;

  bool operator==(const OpFilter&) const = default;
};

// Replays only if the filter asks for counts that were not recorded.
OpList list_ops(Session& session, const OpFilter& filter);
ScopeList count_by_scope(const OpList& list);

// An input or output by its name, or else an operand or result of an op: by default its first
// result.
struct TensorChoice {
  std::string name;
  std::optional<int64_t> op;
  std::optional<int64_t> operand;  // These two count from 1, as reports do.
  std::optional<int64_t> result;
  std::string slice;  // As NumPy writes it, without steps: "0,2:5,-1".
  std::string save;   // A .npy file to write.
};

// Throws Error if there is no such tensor or part.
TensorValues inspect_tensor(Session& session, const TensorChoice& choice);

}  // namespace nanhunt
