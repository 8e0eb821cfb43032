#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> exp_overflow(RuleContext& context) {
  using enum Primitive;
  // 10 ** x is exp by another name.
  const bool has_own_base = context.is_birth_at({Pow}) && context.overflowed() &&
                            is_constant(context.replay, context.arg_place(0)) &&
                            context.arg(0).real() > 1;
  if (!has_own_base && !(context.is_birth() && context.maths().overflow == Overflow::Exponential)) {
    return std::nullopt;
  }
  const size_t exponent = has_own_base ? 1 : 0;
  const double limit = std::log(info(context.dtype()).largest) /
                       (has_own_base ? std::log(context.arg(0).real()) : 1);
  Explanation explanation{
      {.headline = "exp of a large number overflows",
       .label = context.what_happened(),
       .advice = "Subtract the maximum before exp, or use the framework's softmax, logsumexp, "
                 "sigmoid or softplus",
       .notes = {cat("in ", info(context.dtype()).name, ", it overflows for exponents above ",
                     number(limit))},
       .details = {{"argument", context.arg(exponent).real()}, {"limit", limit}}},
      {}};
  if (!context.in_gradient()) {
    add_stable_forms(explanation.repairs, context.trace, context.op);
    const std::string what = "the input of " + plain_name(context.trace, context.op);
    for (const double bound : {std::floor(limit * 0.9), std::floor(limit / 5)}) {
      const double low = context.is(Sinh) || context.is(Cosh) ? -bound : -HUGE_VAL;
      add_clamp(explanation.repairs, context.trace, context.op, context.operand_of_arg(exponent),
                what, low, bound);
    }
  }
  return explanation;
}

}  // namespace nanhunt::rules
