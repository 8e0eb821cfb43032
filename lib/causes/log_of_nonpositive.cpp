#include "causes/rules.h"
#include "causes/zero_note.h"

namespace nanhunt::rules {

std::optional<Explanation> log_of_nonpositive(Scene& scene) {
  if (!scene.is_birth_at({Primitive::Log, Primitive::Log1p})) {
    return std::nullopt;
  }
  const bool negative = classify(scene.result()) == kNan;
  Explanation explanation{
      .headline = negative ? "the log of a negative number is NaN" : "the log of 0 is -Inf",
      .label = scene.what_happened(),
      .advice =
          negative
              ? "Find out why the value can be negative; a clamp only hides that"
              : "Work with logits or log-probabilities, as log_softmax and the losses on logits do",
      .details = {{"argument", scene.arg(0).real()}}};
  explain_zero(scene, explanation);
  add_stable_forms(explanation.repairs, scene.trace, scene.written_op());
  add_domain_repairs(explanation.repairs, scene, scene.written_op());
  return explanation;
}

}  // namespace nanhunt::rules
