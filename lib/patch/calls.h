// Finds the expression that made an op. All of these throw NoSafePatch rather than guess.
#pragma once

#include "graph/trace.h"
#include "patch/syntax.h"

namespace nanhunt {

// The calls of the user's source, and the ops that each of them made.
class SourceCalls {
 public:
  explicit SourceCalls(const Trace& trace) : trace_(trace) {}

  // The call or operator of the framework that made the op, with no layer or model in between.
  Syntax of(int op);
  // All ops of all runs of the op's call, without their gradients.
  std::vector<int> ops_of_call(int op);
  // One op for each call among `runs`. A change to the source holds for every run, so none of a
  // call's runs may be missing.
  std::vector<int> one_of_each(const std::vector<int>& runs);

  // The call's argument that is this operand of the op. No other op of the call may read it.
  Syntax argument(int op, int operand);
  // Whether one run of the user's function made both ops, as far as their stacks show.
  bool share_caller(int op, int other) const;

 private:
  const std::vector<int>& ops_at(const Frame* frame);
  std::span<const int> frames_inside(int op) const;
  bool fits(int op, const Syntax& call) const;
  std::optional<Syntax> find(int op);
  std::optional<Syntax> find_by_order(int op, const Frame& frame);

  const Trace& trace_;
  std::map<const Frame*, std::vector<int>> ops_;
  std::map<int, std::optional<Syntax>> by_site_;
};

// The two sides of `a / b`, `a.div(b)` or `torch.div(a, b)`.
Syntax side_of(const Syntax& call, size_t side);
// The tensor that a function of one tensor is applied to.
Syntax input_of(const Syntax& call);
// The axis of a reduction or a softmax, if one is given.
std::optional<Syntax> axis_of(const Syntax& call, size_t position = 1);

}  // namespace nanhunt
