#include "causes/rules.h"
#include "causes/zero_note.h"

namespace nanhunt::rules {

std::optional<Explanation> divide_by_zero(RuleContext& context) {
  const std::optional<size_t> zero = context.zero_at_pole();
  if (!zero) {
    return std::nullopt;
  }
  Explanation explanation{
      {.headline = "a division by zero",
       .label = context.what_happened(),
       .advice = "Keep the divisor away from 0, or treat that case apart before dividing"},
      {}};
  explain_zero(context, explanation);
  if (!context.in_gradient()) {
    const std::string what =
        (*zero == 1 ? "the divisor of " : "the input of ") + plain_name(context.trace, context.op);
    const int operand = context.operand_of_arg(*zero);
    add_shift(explanation.repairs, context.trace, context.op, operand, what);
    if (operand == kNone) {
      add_inner_shift(explanation.repairs, context, *zero);
    }
  }
  return explanation;
}

}  // namespace nanhunt::rules
