#include "blame/recorded_trail.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> nonfinite_state(RuleContext& context) {
  const Input* input = context.event.kind == Event::Kind::Leaf
                           ? input_of(context.trace, context.event.value)
                           : nullptr;
  if (input == nullptr || !is_state(input->role)) {
    return std::nullopt;
  }
  const std::string counts =
      to_string(context.trace.extent(context.event.value).is_whole()
                    ? context.replay.backend().scan(context.replay.read(input->view))
                    : counts_of_leaf(context.replay, context.event.value));
  return Explanation{
      {.headline = cat("`", input->name, "` already held NaN or Inf when the step began"),
       .label = cat("reads `", input->name, "`, which holds ", counts),
       .advice =
           context.trace.summary.step == 0
               ? "Look at how it is initialised, and at the checkpoint that it was loaded from"
               : "It went bad before this step: record an earlier one, or look at what writes it "
                 "between steps"},
      {}};
}

}  // namespace nanhunt::rules
