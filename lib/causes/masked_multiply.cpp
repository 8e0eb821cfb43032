#include "causes/discarded_value.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> masked_multiply(Scene& scene) {
  const Meeting* meeting = discarding_meeting(scene);
  if (meeting == nullptr) {
    return std::nullopt;
  }
  Explanation explanation = explain_discarded(scene, *meeting);
  explanation.headline = "a zero mask does not remove NaN or Inf";
  BodyValues product(scene.replay, meeting->place);
  const int slot = meeting->place.slot;
  const bool by_element =
      !product.body().is_input(slot) && product.body().node(slot).primitive == Primitive::Mul;
  const int64_t position = first_marked(meeting->elements);
  explanation.label = (by_element ? expression_at(product, slot, position)
                                  : number(product.at(slot).at(position)) + " × 0") +
                      " is NaN, not 0";
  if (scene.op != kNone) {
    scene.relate(explanation.related, "origin", scene.op, scene.what_happened());
  }
  explanation.advice =
      cat("Select with ", scene.spelled("where"),
          " instead of multiplying, and do so before the value meets anything that has a gradient");
  if (scene.is(Primitive::Constant) && scene.overflowed()) {
    add_smaller_constant(explanation.repairs, scene, scene.node()->value.real());
  }
  add_guards(explanation.repairs, scene, first_op_on_branch(scene), false);
  add_finite_mask(explanation.repairs, scene);
  return explanation;
}

}  // namespace nanhunt::rules
