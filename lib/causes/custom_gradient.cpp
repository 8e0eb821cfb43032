#include "causes/rules.h"
#include "causes/slope.h"

namespace nanhunt::rules {

std::optional<Explanation> custom_gradient(RuleContext& context) {
  if (context.op == kNone || context.site().gradient != Gradient::Custom ||
      context.event.kind == Event::Kind::Raise) {
    return std::nullopt;
  }
  // Only a finite slope shows that the formula is at fault, and not the function itself.
  const std::optional<Slope> slope = true_slope(context);
  if (!slope || !slope->finite) {
    return std::nullopt;
  }
  Explanation explanation{
      {.headline = "a hand-written gradient is not finite where the function's slope is",
       .label = context.what_happened(),
       .advice = "Rewrite the gradient's formula so that its intermediate values stay finite"},
      {}};
  state_slope(*slope, explanation);
  context.relate(explanation.related, "forward", context.trace.ops[context.op].forward,
                 "the function that it differentiates");
  return explanation;
}

}  // namespace nanhunt::rules
