#include <algorithm>

#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> overflow(RuleContext& context) {
  if (!context.overflowed()) {
    return std::nullopt;
  }
  const DTypeInfo& type = info(context.dtype());
  Explanation explanation{
      {.headline = cat("a value is too large for ", type.name),
       .label = context.what_happened(),
       .advice = "Rescale or normalise the values, or work with their logarithms",
       .notes = {cat("the largest ", type.name, " is ", number(type.largest))},
       .details = {{"largest", type.largest}}},
      {}};
  const std::vector<int> runs = runs_of_call(context.trace, context.op);
  const auto same_scope = [&](int run) {
    return context.trace.site(run).scope == context.site().scope;
  };
  const int64_t earlier =
      std::count_if(runs.begin(), std::ranges::find(runs, context.op), same_scope);
  if (earlier > 0 && !context.in_gradient() && context.trace.ops[context.op].iteration == kNone) {
    explanation.notes.push_back(
        cat("this line had run ", counted(earlier, "time"), " before in the step"));
  }
  return explanation;
}

}  // namespace nanhunt::rules
