#include <algorithm>

#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> overflow(Scene& scene) {
  if (!scene.overflowed()) {
    return std::nullopt;
  }
  const DTypeInfo& type = info(scene.dtype());
  Explanation explanation{
      .headline = cat("a value is too large for ", type.name),
      .label = scene.what_happened(),
      .advice = "Rescale or normalise the values, or work with their logarithms",
      .notes = {cat("the largest ", type.name, " is ", number(type.largest))},
      .details = {{"largest", type.largest}}};
  const std::vector<int> runs = runs_of_call(scene.trace, scene.op);
  const auto same_scope = [&](int run) {
    return scene.trace.site(run).scope == scene.site().scope;
  };
  const int64_t earlier =
      std::count_if(runs.begin(), std::ranges::find(runs, scene.op), same_scope);
  if (earlier > 0 && !scene.in_gradient() && scene.trace.ops[scene.op].iteration == kNone) {
    explanation.notes.push_back(
        cat("this line had run ", counted(earlier, "time"), " before in the step"));
  }
  return explanation;
}

}  // namespace nanhunt::rules
