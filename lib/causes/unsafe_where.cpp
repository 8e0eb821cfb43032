#include "causes/discarded_value.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

std::string label_of(RuleContext& context, Explanation& explanation) {
  if (!context.in_gradient()) {
    const std::string happened = context.what_happened();
    return (happened.empty() ? "the result is not finite" : happened) +
           ", and the gradient is computed from it";
  }
  const std::optional<RuleContext::ForwardValue> forward = context.forward_value();
  if (!forward) {
    return "the derivative is not finite: " + context.what_happened();
  }
  explanation.details["forward_value"] = forward->value;
  const bool finite = std::isfinite(forward->value);
  return cat(forward->expression, " is ", number(forward->value),
             finite ? ": the value is finite, and only its derivative is not"
                    : ", and its derivative is not finite either");
}

}  // namespace

std::optional<Explanation> unsafe_where(RuleContext& context) {
  const MaskedProduct* masked = discarding_product(context);
  if (masked == nullptr || context.trace.site(masked->place.op).phase != Phase::Backward) {
    return std::nullopt;
  }
  Explanation explanation = explain_discarded(context, *masked);
  const bool by_mask = is_plain_product(context.trace, masked->selection);
  explanation.headline = by_mask ? "a value that a mask discards makes the gradient NaN"
                                 : "a branch that `where` discards makes the gradient NaN";
  explanation.advice =
      "Discard before computing, not after: make the input safe wherever the result is not used";

  if (context.event.kind != Event::Kind::Leaf) {
    explanation.label = label_of(context, explanation);
  }
  if (context.trace.ops[masked->place.op].forward != context.written_op() && context.op != kNone) {
    context.relate(explanation.related, "origin", context.op, explanation.label);
    explanation.label = "its gradient multiplies that by 0";
  }
  const bool infinite = (context.event.classes() & kNan) == 0;
  const bool divides = context.zero_at_pole().has_value() && context.in_gradient();
  context.relate(explanation.related, "where", masked->selection,
                 cat("discards it, but the gradient is 0 × ", infinite || divides ? "Inf" : "NaN"));
  const int first = first_op_on_branch(context);
  add_guards(explanation.repairs, context, first, true);
  if (const int forward = context.trace.ops[masked->place.op].forward;
      forward != kNone && forward != first) {
    add_guards(explanation.repairs, context, forward, true);
  }
  const size_t guards = explanation.repairs.size();
  add_domain_repairs(explanation.repairs, context, first);
  for (size_t i = guards; i < explanation.repairs.size(); ++i) {
    explanation.repairs[i].must_keep_loss = true;
  }
  return explanation;
}

}  // namespace nanhunt::rules
