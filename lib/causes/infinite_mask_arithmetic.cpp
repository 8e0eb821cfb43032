#include "causes/masks.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> infinite_mask_arithmetic(RuleContext& context) {
  const bool turned = context.event.kind == Event::Kind::Turn && context.node() != nullptr;
  if (!turned && !(context.is_birth_at({Primitive::Constant}) &&
                   is_deliberate(context.replay, context.event))) {
    return std::nullopt;
  }
  Explanation explanation{
      .headline = turned ? "a deliberate infinity meets 0 or another infinity"
                         : "a deliberate infinity is never masked out again",
      .label = turned ? context.what_happened()
                      : "fills in " + number(context.result()) + ", and that element is used",
      .advice = cat("Take the masked elements out with ", context.spelled("where"),
                    " before computing with them")};
  if (turned) {
    relate_masks(context, explanation);
  }
  add_finite_mask(explanation.repairs, context);
  return explanation;
}

}  // namespace nanhunt::rules
