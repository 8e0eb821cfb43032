#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> domain_error(RuleContext& context) {
  if (!context.left_domain()) {
    return std::nullopt;
  }
  Explanation explanation{{.headline = cat(info(context.node()->primitive).name,
                                           " is defined only for ", context.maths().domain),
                           .label = context.what_happened(),
                           .advice = "If the value is only a rounding error away from the domain, "
                                     "clamp it; if it is far, the fault lies before this op",
                           .details = {{"argument", context.arg(0).real()}}},
                          {}};
  add_domain_repairs(explanation.repairs, context, context.written_op());
  return explanation;
}

}  // namespace nanhunt::rules
