#include "causes/range_fault.h"
#include "causes/rules.h"

namespace nanhunt::rules {

namespace {

// The op's only integer operand, or kNone. The op may reshape or mask it before indexing with it.
int labels_operand(const RuleContext& context) {
  int found = kNone;
  for (int operand = 0; operand < context.trace.ops[context.op].operand_count; ++operand) {
    if (!is_inexact(context.trace.type(context.trace.operands(context.op)[operand]).dtype)) {
      if (found != kNone) {
        return kNone;
      }
      found = operand;
    }
  }
  return found;
}

}  // namespace

std::optional<Explanation> label_out_of_range(RuleContext& context) {
  const std::optional<RangeFault> fault = find_range_fault(context);
  if (!fault || !fault->labels) {
    return std::nullopt;
  }
  Explanation explanation = explain_range_fault(context, *fault, "label");
  explanation.headline = cat("a class label lies outside the ", fault->length, " classes");
  explanation.advice = fault->looks_one_based
                           ? "The labels look 1-based: subtract 1 from them, or add a class"
                           : "Correct the label, add a class, or make the loss ignore this value";
  const int operand = labels_operand(context);
  if (fault->looks_one_based && operand != kNone) {
    explanation.repairs.push_back(
        {"Subtract 1 from the labels",
         [&trace = context.trace, op = context.op, operand](Editor& editor) {
           return editor.change_operand(runs_of_call(trace, op), operand, shifted_by(-1), false);
         }});
  }
  return explanation;
}

}  // namespace nanhunt::rules
