#include "causes/rules.h"
#include "causes/zero_note.h"

namespace nanhunt::rules {

std::optional<Explanation> log_of_nonpositive(RuleContext& context) {
  if (!context.is_birth_at({Primitive::Log, Primitive::Log1p})) {
    return std::nullopt;
  }
  const bool negative = classify(context.result()) == kNan;
  Explanation explanation{
      {.headline = negative ? "the log of a negative number is NaN" : "the log of 0 is -Inf",
       .label = context.what_happened(),
       .advice = negative ? "Find out why the value can be negative; a clamp only hides that"
                          : "Work with logits or log-probabilities, as log_softmax and the losses "
                            "on logits do",
       .details = {{"argument", context.arg(0).real()}}},
      {}};
  explain_zero(context, explanation);
  add_stable_forms(explanation.repairs, context.trace, context.written_op());
  add_domain_repairs(explanation.repairs, context, context.written_op());
  return explanation;
}

}  // namespace nanhunt::rules
