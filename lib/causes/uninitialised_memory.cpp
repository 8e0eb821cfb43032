#include "causes/origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> uninitialised_memory(RuleContext& context) {
  if (context.event.value == kNone || !is_unwritten(context.trace, context.event.value)) {
    return std::nullopt;
  }
  const OriginExplanation at_origin =
      origin_in_unwritten_memory(context.replay, context.event.value);
  return Explanation{{.headline = "NaN or Inf came from memory that nothing had written",
                      .label = "leaves part of the tensor unwritten, and that part is read",
                      .advice = at_origin.advice},
                     {.at_origin = at_origin}};
}

}  // namespace nanhunt::rules
