// Formulas that are spelled out in several ops, and that one function computes without overflow.
#pragma once

#include "graph/trace.h"

namespace nanhunt {

struct Formula {
  // x is the operand of its first op.
  enum class Kind : uint8_t {
    LogSoftmax,       // log(softmax(x))
    LogSigmoid,       // log(sigmoid(x))
    LogOfComplement,  // log(1 - sigmoid(x))
    Softplus,         // log(1 + exp(x))
    Sigmoid,          // 1 / (1 + exp(x))
    LogSumExp,        // log(sum(exp(x)))
  };

  Kind kind = Kind::LogSoftmax;
  int first = kNone;
  int middle = kNone;  // The op in between, if there is one.
  int last = kNone;
  Shape axes{};  // Of the softmax or the sum.

  bool starts_with_exp() const { return kind >= Kind::Softplus; }
};

// The formula that the op ends.
std::optional<Formula> formula_ending_at(const Trace& trace, int last);

// For `e = exp(x)` that is only used in `e / sum(e)`: the sum's op. Else kNone.
int normalising_sum(const Trace& trace, int exp);
// The axes of an op that only sums its operand.
std::optional<Shape> summed_axes(const Trace& trace, int op);

}  // namespace nanhunt
