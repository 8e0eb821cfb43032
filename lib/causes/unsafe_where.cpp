#include "causes/discarded_value.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

std::string label_of(Scene& scene, Explanation& explanation) {
  if (!scene.in_gradient()) {
    const std::string happened = scene.what_happened();
    return (happened.empty() ? "the result is not finite" : happened) +
           ", and the gradient is computed from it";
  }
  const std::optional<Scene::ForwardValue> forward = scene.forward_value();
  if (!forward) {
    return "the derivative is not finite: " + scene.what_happened();
  }
  explanation.details["forward_value"] = forward->value;
  const bool finite = std::isfinite(forward->value);
  return cat(forward->expression, " is ", number(forward->value),
             finite ? ": the value is finite, and only its derivative is not"
                    : ", and its derivative is not finite either");
}

}  // namespace

std::optional<Explanation> unsafe_where(Scene& scene) {
  const Meeting* meeting = discarding_meeting(scene);
  if (meeting == nullptr || scene.trace.site(meeting->place.op).phase != Phase::Backward) {
    return std::nullopt;
  }
  Explanation explanation = explain_discarded(scene, *meeting);
  const bool by_mask = is_plain_product(scene.trace, meeting->selection);
  explanation.headline = by_mask ? "a value that a mask discards makes the gradient NaN"
                                 : "a branch that `where` discards makes the gradient NaN";
  explanation.advice =
      "Discard before computing, not after: make the input safe wherever the result is not used";

  if (scene.event.kind != Event::Kind::Leaf) {
    explanation.label = label_of(scene, explanation);
  }
  if (scene.trace.ops[meeting->place.op].forward != scene.written_op() && scene.op != kNone) {
    scene.relate(explanation.related, "origin", scene.op, explanation.label);
    explanation.label = "its gradient multiplies that by 0";
  }
  const bool infinite = (scene.event.classes() & kNan) == 0;
  const bool divides = scene.zero_at_pole().has_value() && scene.in_gradient();
  scene.relate(explanation.related, "where", meeting->selection,
               cat("discards it, but the gradient is 0 × ", infinite || divides ? "Inf" : "NaN"));
  const int first = first_op_on_branch(scene);
  add_guards(explanation.repairs, scene, first, true);
  if (const int met = scene.trace.ops[meeting->place.op].forward; met != kNone && met != first) {
    add_guards(explanation.repairs, scene, met, true);
  }
  const size_t guards = explanation.repairs.size();
  add_domain_repairs(explanation.repairs, scene, first);
  for (size_t i = guards; i < explanation.repairs.size(); ++i) {
    explanation.repairs[i].must_keep_loss = true;
  }
  return explanation;
}

}  // namespace nanhunt::rules
