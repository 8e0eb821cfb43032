#include "causes/discarded_value.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> masked_multiply(RuleContext& context) {
  const MaskedProduct* meeting = discarding_meeting(context);
  if (meeting == nullptr) {
    return std::nullopt;
  }
  Explanation explanation = explain_discarded(context, *meeting);
  explanation.headline = "a zero mask does not remove NaN or Inf";
  BodyValues product(context.replay, meeting->place);
  const int slot = meeting->place.slot;
  const bool by_element =
      !product.body().is_input(slot) && product.body().node(slot).primitive == Primitive::Mul;
  const int64_t position = first_marked(meeting->elements);
  explanation.label = (by_element ? expression_at(product, slot, position)
                                  : number(product.at(slot).at(position)) + " × 0") +
                      " is NaN, not 0";
  if (context.op != kNone) {
    context.relate(explanation.related, "origin", context.op, context.what_happened());
  }
  explanation.advice =
      cat("Select with ", context.spelled("where"),
          " instead of multiplying, and do so before the value meets anything that has a gradient");
  if (context.is(Primitive::Constant) && context.overflowed()) {
    add_smaller_constant(explanation.repairs, context, context.node()->value.real());
  }
  add_guards(explanation.repairs, context, first_op_on_branch(context), false);
  add_finite_mask(explanation.repairs, context);
  return explanation;
}

}  // namespace nanhunt::rules
