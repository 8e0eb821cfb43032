#include "causes/rules.h"
#include "causes/slope.h"

namespace nanhunt::rules {

std::optional<Explanation> singular_gradient(RuleContext& context) {
  if (!context.in_gradient() || !context.zero_at_pole()) {
    return std::nullopt;
  }
  if (context.site().gradient == Gradient::Custom) {
    const std::optional<Slope> slope = true_slope(context);
    if (!slope || slope->finite) {
      return std::nullopt;
    }
  }
  const std::optional<RuleContext::ForwardValue> forward = context.forward_value();
  if (forward && !std::isfinite(forward->value)) {
    return std::nullopt;
  }
  const int op = context.written_op();
  const std::string name = plain_name(context.trace, op);
  Explanation explanation{
      {.headline = "the value is finite, but its derivative is not",
       .label = forward ? cat(forward->expression, " is ", number(forward->value),
                              ", where the slope is infinite")
                        : "has no finite derivative here",
       .advice = "Keep the input away from the singular point, with an epsilon inside the root or "
                 "a clamp short of the edge",
       .notes = {"in the gradient, " + context.what_happened()}},
      {}};
  if (forward) {
    explanation.details["forward_value"] = forward->value;
  }
  if (op == context.op) {
    return explanation;
  }
  add_domain_repairs(explanation.repairs, context, op);
  if (explanation.repairs.empty() && context.trace.ops[op].operand_count > 0) {
    add_inner_epsilon(explanation.repairs, context.trace, op);
    add_shift(explanation.repairs, context.trace, op, 0, "the input of " + name);
  }
  return explanation;
}

}  // namespace nanhunt::rules
