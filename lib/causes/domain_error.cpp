#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

// Empty unless the node left its domain.
std::string domain_of(Scene& scene) {
  using enum Primitive;
  switch (scene.node()->primitive) {
    case Sqrt:
      return "numbers that are not negative";
    case Rsqrt:
      return "positive numbers";
    case Asin:
    case Acos:
      return "[-1, 1]";
    case Atanh:
    case Erfinv:
      return "numbers strictly between -1 and 1";
    case Acosh:
      return "numbers from 1 up";
    case Lgamma:
    case Digamma:
      return scene.arg(0).real() <= 0 ? "numbers other than 0 and the negative integers" : "";
    case Pow:
      return classify(scene.result()) == kNan ? "whole exponents if the base is negative" : "";
    default:
      return "";
  }
}

}  // namespace

std::optional<Explanation> domain_error(Scene& scene) {
  const std::string domain = scene.is_birth() ? domain_of(scene) : "";
  if (domain.empty()) {
    return std::nullopt;
  }
  Explanation explanation{
      .headline = cat(info(scene.node()->primitive).name, " is defined only for ", domain),
      .label = scene.what_happened(),
      .advice =
          "If the value is only a rounding error away from the domain, clamp it; if it is far, the "
          "fault lies before this op",
      .details = {{"argument", scene.arg(0).real()}}};
  add_domain_repairs(explanation.repairs, scene, scene.written_op());
  return explanation;
}

}  // namespace nanhunt::rules
