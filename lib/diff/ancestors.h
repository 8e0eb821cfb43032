// The values that lead to a differing output of one step. Each is shared (the other step has it
// too), harmless (the other step lacks it, but a shared value is made from it) or suspect.
#pragma once

#include "diff/numbering.h"

namespace nanhunt {

class Ancestors {
 public:
  // With `after_backward`, all values of the backward pass are harmless.
  Ancestors(const StepPair& step, const Numbering& numbering, size_t side, bool after_backward);

  int depth(int value) const { return depth_[value]; }
  bool is_harmless(int value) const { return is_harmless_[value]; }
  // Whether this operand of `reader` may be why the reader's result differs. Within one pass, even
  // a harmless value may be: shuffled rows give the same mean, but another product.
  bool is_suspect(int value, int reader) const;

  // The value of which this one is a copy in another layout, or else itself.
  int source(int value) const;

  bool is_copy(int value) const;

  // The value of which this one is a copy or a cast.
  int original(int value) const;

  // The earliest suspects behind `from`: those with no suspect operand. Two programs often build
  // the same mask or table by other ops, so `only_learned` skips what no parameter flows into.
  std::vector<int> roots(std::vector<int> from, bool only_learned) const;

  // The groups of the shared values that its op reads.
  std::vector<int> shared_operands(int value) const;

  bool is_learned(int value) const { return is_learned_[value]; }

  std::string name(int value) const;

  // The number of ops from this value to an op that depends on it and resembles the producer of
  // `other_value`; INT_MAX if there is none.
  int ops_until_like(int value, const Trace& other_trace, int other_value) const;

 private:
  void mark_harmless(int op);

  const Trace& trace_;
  const Numbering& numbering_;
  size_t side_;
  std::vector<int> depth_;
  std::vector<bool> is_learned_;  // It follows from a parameter or an optimizer's state.
  std::vector<bool> is_harmless_;
};

}  // namespace nanhunt
