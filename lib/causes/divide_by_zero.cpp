#include "causes/rules.h"
#include "causes/zero_note.h"

namespace nanhunt::rules {

std::optional<Explanation> divide_by_zero(Scene& scene) {
  const std::optional<size_t> zero = scene.zero_at_pole();
  if (!zero) {
    return std::nullopt;
  }
  Explanation explanation{
      .headline = "a division by zero",
      .label = scene.what_happened(),
      .advice = "Keep the divisor away from 0, or treat that case apart before dividing"};
  explain_zero(scene, explanation);
  if (!scene.in_gradient()) {
    const std::string what =
        (*zero == 1 ? "the divisor of " : "the input of ") + plain_name(scene.trace, scene.op);
    const int operand = scene.operand_of_arg(*zero);
    add_shift(explanation.repairs, scene.trace, scene.op, operand, what);
    if (operand == kNone) {
      add_inner_shift(explanation.repairs, scene, *zero);
    }
  }
  return explanation;
}

}  // namespace nanhunt::rules
