#include "causes/range_fault.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> index_out_of_range(Scene& scene) {
  const std::optional<RangeFault> fault = find_range_fault(scene);
  if (!fault) {
    return std::nullopt;
  }
  Explanation explanation = explain_range_fault(scene, *fault, "index");
  explanation.headline = cat("an index lies outside an axis of length ", fault->length);
  explanation.advice = fault->looks_one_based
                           ? "The indexes look 1-based: subtract 1 from them, or enlarge the table"
                           : "Correct the index where it is made, or enlarge the table";
  return explanation;
}

}  // namespace nanhunt::rules
