#include "causes/discarded_value.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> masked_multiply(RuleContext& context) {
  const MaskedProduct* masked = discarding_product(context);
  if (masked == nullptr) {
    return std::nullopt;
  }
  Explanation explanation = explain_discarded(context, *masked);
  explanation.headline = "a zero mask does not remove NaN or Inf";
  BodyValues product(context.replay, masked->place);
  const int slot = masked->place.slot;
  const bool by_element =
      !product.body().is_input(slot) && product.body().node(slot).primitive == Primitive::Mul;
  const int64_t position = first_marked(masked->elements);
  explanation.label = (by_element ? expression_at(product, slot, position)
                                  : number(product.at(slot).at(position)) + " × 0") +
                      " is NaN, not 0";
  if (context.op != kNone) {
    context.relate(explanation.related, "origin", context.op, context.what_happened());
  }
  explanation.advice =
      cat("Select with ", context.where_function(),
          " instead of multiplying, and do so before the value meets anything that has a gradient");
  if (context.is(Primitive::Constant) && context.overflowed()) {
    add_smaller_constant(explanation.repairs, context, context.node()->value.real());
  }
  add_guards(explanation.repairs, context, first_op_on_branch(context), false);
  add_finite_mask(explanation.repairs, context);
  return explanation;
}

}  // namespace nanhunt::rules
