#include "causes/infinite_masks.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> infinite_mask_arithmetic(RuleContext& context) {
  const bool became_nan = context.event.kind == Event::Kind::InfToNan && context.node() != nullptr;
  if (!became_nan && !(context.is_birth_at({Primitive::Constant}) &&
                       is_deliberate(context.replay, context.event))) {
    return std::nullopt;
  }
  Explanation explanation{
      {.headline = became_nan ? "a deliberate infinity meets 0 or another infinity"
                              : "a deliberate infinity is never masked out again",
       .label = became_nan ? context.what_happened()
                           : "fills in " + number(context.result()) + ", and that element is used",
       .advice = cat("Take the masked elements out with ", context.where_function(),
                     " before computing with them")},
      {}};
  if (became_nan) {
    relate_masks(context, explanation);
  }
  add_finite_mask(explanation.repairs, context);
  return explanation;
}

}  // namespace nanhunt::rules
