// A change to one operand of a call. The what-if and the patch are both derived from it.
#pragma once

#include "causes/repairs/offer.h"

namespace nanhunt {

struct OperandChange {
  enum class Kind : uint8_t {
    Shift,           // x + amount
    Clamp,           // x, within [low, high]
    Diagonal,        // x + amount × identity
    RisingDiagonal,  // x + amount × diag(1, 2, 3, ...)
    KeepPositive,    // where(x > 0, x, amount)
    KeepNonzero,     // where(x != 0, x, amount)
    KeepFinite,      // where(isfinite(x), x, amount)
  };

  Kind kind = Kind::Shift;
  double amount = 0;
  double low = -HUGE_VAL;
  double high = HUGE_VAL;

  // `what` names the operand.
  std::string in_words(const std::string& what) const;
  int in_body(NodeBuilder& nodes, int slot) const;
  void in_source(Rewrite& rewrite, const Syntax& argument, DType dtype) const;
  // Whether the elements that it moves get no gradient.
  bool flattens() const { return kind == Kind::Clamp || kind >= Kind::KeepPositive; }
};

void add_change(Repairs& repairs, const Trace& trace, int op, int operand, const std::string& what,
                const OperandChange& change);

}  // namespace nanhunt
