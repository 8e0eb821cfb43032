#include "causes/range_fault.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> index_out_of_range(RuleContext& context) {
  const std::optional<RangeFault> fault = find_range_fault(context);
  if (!fault) {
    return std::nullopt;
  }
  Explanation explanation = explain_range_fault(context, *fault, "index");
  explanation.headline = cat("an index lies outside an axis of length ", fault->length);
  explanation.advice =
      "If the index is meant, as a token that was added is, enlarge the table; else correct it "
      "where it is made";
  return explanation;
}

}  // namespace nanhunt::rules
