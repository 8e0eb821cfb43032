#include <algorithm>

#include "causes/rules.h"
#include "causes/slope.h"

namespace nanhunt::rules {
namespace {

bool is_multiplied_up(const RuleContext& context, int factors) {
  const auto multiplies = [](const Node& node) {
    return (node.primitive == Primitive::Reduce || node.primitive == Primitive::Scan) &&
           node.combine == Combine::Prod;
  };
  for (int op = 0; op < context.op; ++op) {
    if (std::ranges::count(context.trace.operands(op), factors, &View::value) > 0 &&
        has_node(context.trace.body(op), multiplies)) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::optional<Explanation> prod_gradient_at_zero(RuleContext& context) {
  if (!context.in_gradient() || !context.is_birth_at({Primitive::Div}) || !context.zero_at_pole()) {
    return std::nullopt;
  }
  const int operand = context.operand_of_arg(1);
  if (operand == kNone ||
      !is_multiplied_up(context, context.trace.operands(context.op)[operand].value)) {
    return std::nullopt;
  }
  Explanation explanation{
      {.headline = "a product's gradient is computed by dividing by a factor that is 0",
       .label = context.what_happened(),
       .advice = "Multiply the factors before and after each one instead of dividing, as the "
                 "framework's own gradient of a product does"},
      {}};
  if (const std::optional<Slope> slope =
          context.trace.is_partial() ? std::nullopt : true_slope(context)) {
    state_slope(*slope, explanation);
  }
  return explanation;
}

}  // namespace nanhunt::rules
