#include "blame/recorded_trail.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> nonfinite_input(RuleContext& context) {
  const Input* input = context.event.kind == Event::Kind::Leaf
                           ? input_of(context.trace, context.event.value)
                           : nullptr;
  if (context.event.kind != Event::Kind::Leaf || (input != nullptr && is_state(input->role))) {
    return std::nullopt;
  }
  const bool in_batch = input != nullptr && input->role == InputRole::Batch;
  const std::string counts = to_string(counts_of_leaf(context.replay, context.event.value));
  return Explanation{
      {.headline = in_batch ? "the batch already held NaN or Inf"
                            : "a tensor from outside the step already held NaN or Inf",
       .label = cat("reads ", input == nullptr ? "a tensor" : "`" + input->name + "`",
                    ", which holds ", counts),
       .advice = "No op of this step made the value: look at the data, and at what prepares it"},
      {}};
}

}  // namespace nanhunt::rules
