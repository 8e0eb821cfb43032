#include "causes/masks.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> infinite_mask_arithmetic(Scene& scene) {
  const bool turned = scene.event.kind == Event::Kind::Turn && scene.node() != nullptr;
  if (!turned &&
      !(scene.is_birth_at({Primitive::Constant}) && is_deliberate(scene.replay, scene.event))) {
    return std::nullopt;
  }
  Explanation explanation{
      .headline = turned ? "a deliberate infinity meets 0 or another infinity"
                         : "a deliberate infinity is never masked out again",
      .label = turned ? scene.what_happened()
                      : "fills in " + number(scene.result()) + ", and that element is used",
      .advice = cat("Take the masked elements out with ", scene.spelled("where"),
                    " before computing with them")};
  if (turned) {
    relate_masks(scene, explanation);
  }
  add_finite_mask(explanation.repairs, scene);
  return explanation;
}

}  // namespace nanhunt::rules
