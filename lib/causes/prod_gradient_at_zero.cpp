#include <algorithm>

#include "causes/rules.h"
#include "causes/slope.h"

namespace nanhunt::rules {
namespace {

bool is_multiplied_up(const Scene& scene, int factors) {
  const auto multiplies = [](const Node& node) {
    return (node.primitive == Primitive::Reduce || node.primitive == Primitive::Scan) &&
           node.combine == Combine::Prod;
  };
  for (int op = 0; op < scene.op; ++op) {
    if (std::ranges::count(scene.trace.operands(op), factors, &View::value) > 0 &&
        has_node(scene.trace.body(op), multiplies)) {
      return true;
    }
  }
  return false;
}

}  // namespace

std::optional<Explanation> prod_gradient_at_zero(Scene& scene) {
  if (!scene.in_gradient() || !scene.is_birth_at({Primitive::Div}) || !scene.zero_at_pole()) {
    return std::nullopt;
  }
  const int operand = scene.operand_of_arg(1);
  if (operand == kNone || !is_multiplied_up(scene, scene.trace.operands(scene.op)[operand].value)) {
    return std::nullopt;
  }
  Explanation explanation{
      .headline = "a product's gradient is computed by dividing by a factor that is 0",
      .label = scene.what_happened(),
      .advice =
          "Multiply the factors before and after each one instead of dividing, as the framework's "
          "own gradient of a product does"};
  if (const std::optional<Slope> slope =
          scene.trace.is_partial() ? std::nullopt : true_slope(scene)) {
    state_slope(*slope, explanation);
  }
  return explanation;
}

}  // namespace nanhunt::rules
