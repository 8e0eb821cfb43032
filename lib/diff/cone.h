// The values of one step that lead to a differing output, by what the other step makes of them.
#pragma once

#include "diff/numbering.h"

namespace nanhunt {

class Cone {
 public:
  // With `after_backward`, no value of a backward pass is open to what comes after it.
  Cone(const StepPair& step, const Numbering& numbering, size_t side, bool after_backward);

  int depth(int value) const { return depth_[value]; }
  bool is_harmless(int value) const { return is_harmless_[value]; }
  // Whether the other step lacks it, and it may be to blame for what `reader` makes of it.
  // Within one pass, a value may lead to a shared one and still be wrong, as a mean hides an order.
  bool is_open(int value, int reader) const;

  // The value of which this one is a copy in another layout, or else itself.
  int source(int value) const;

  bool is_copy(int value) const;

  // The value of which this one is a copy or a cast.
  int original(int value) const;

  // The open values that lead to `from`, and have no open operand. Tables and masks are often made
  // in another way to the same end, so with `only_learned` they do not count.
  std::vector<int> roots(std::vector<int> from, bool only_learned) const;

  // The groups of the shared values that its op reads.
  std::vector<int> shared_operands(int value) const;

  bool is_learned(int value) const { return is_learned_[value]; }

  std::string name(int value) const;

  // How far on an op like that one of the other step depends on the value; INT_MAX if none does.
  int ops_until_like(int value, const Trace& other_trace, int other_value) const;

 private:
  // A value that the other step lacks is only another way there, if a shared one is made of it.
  void mark_harmless(int op);

  const Trace& trace_;
  const Numbering& numbering_;
  size_t side_;
  std::vector<int> depth_;
  std::vector<bool> is_learned_;  // It follows from a parameter or an optimizer's state.
  std::vector<bool> is_harmless_;
};

}  // namespace nanhunt
