#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> domain_error(Scene& scene) {
  if (!scene.left_domain()) {
    return std::nullopt;
  }
  Explanation explanation{
      .headline =
          cat(info(scene.node()->primitive).name, " is defined only for ", scene.maths().domain),
      .label = scene.what_happened(),
      .advice =
          "If the value is only a rounding error away from the domain, clamp it; if it is far, the "
          "fault lies before this op",
      .details = {{"argument", scene.arg(0).real()}}};
  add_domain_repairs(explanation.repairs, scene, scene.written_op());
  return explanation;
}

}  // namespace nanhunt::rules
