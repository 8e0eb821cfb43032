#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

bool is_sum(const Source& source) {
  using enum Primitive;
  return source.node != nullptr &&
         (source.node->primitive == Reduce || source.node->primitive == Scatter) &&
         source.node->combine == Combine::Sum;
}

// A mask is bools, or data of only 0 and 1. Activations that happen to be all 0 do not count.
bool sums_a_mask(RuleContext& context, const Source& sum) {
  BodyValues values(context.replay, sum.place.op);
  const size_t summed = sum.node->primitive == Primitive::Scatter ? 1 : 0;
  const int terms = sum.node->args[summed];
  if (values.in_any_block([&] { return !holds_only_zero_and_one(values.at(terms)); })) {
    return false;
  }
  const Source source = source_of_arg(context.replay, sum.place, summed);
  const auto has_a_one = [&] {
    return count_marked(zero_elements(values.at(terms))) < values.at(terms).size();
  };
  if (source.node == nullptr || values.in_any_block(has_a_one)) {
    return true;
  }
  return !is_inexact(context.replay.body(source.place.op)->type(source.place.slot).dtype) ||
         source.node->primitive == Primitive::Select;
}

bool takes_labels(const Body* body) {
  return has_node(body, [](const Node& node) { return node.labels; });
}

bool sums_a_loss(const RuleContext& context, const Source& total) {
  return total.place.op != kNone && takes_labels(context.trace.body(total.place.op));
}

// If every label is ignored, the data is at fault, so give a label as the element to walk back
// from.
std::optional<WrongElement> ignored_label(RuleContext& context) {
  const Source total = source_of_arg(context.replay, context.event.place, 0);
  if (!sums_a_loss(context, total)) {
    return std::nullopt;
  }
  Elements elements(context.replay);
  for (const View& operand : context.trace.operands(total.place.op)) {
    if (is_integer(context.trace.type(operand).dtype) && context.trace.layout(operand).size() > 0 &&
        context.replay.read(operand).at(0) < 0) {
      return WrongElement{elements.of(operand, 0), WrongElement::Kind::Outside, 0, HUGE_VAL};
    }
  }
  return std::nullopt;
}

// Empty unless the divisor is a count.
std::string describe_zero_count(RuleContext& context) {
  const Source total = source_of_arg(context.replay, context.event.place, 0);
  const Source count = source_of_arg(context.replay, context.event.place, 1);
  if (context.arg(0) != 0.0) {
    return "";
  }
  if (sums_a_loss(context, total)) {
    return "every label is ignored or has weight 0";
  }
  if (count.node == nullptr) {
    const bool is_length =
        count.value != kNone && !is_inexact(context.trace.values[count.value].dtype);
    return is_length && is_sum(total) ? "the length is 0" : "";
  }
  if (count.node->primitive == Primitive::Constant && count.node->value == 0.0 && is_sum(total)) {
    const Body& body = *context.replay.body(total.place.op);
    const bool empty = element_count(body.type(total.node->args[0]).shape) == 0;
    return empty ? "there is no element" : "there is one element, and no degree of freedom";
  }
  if (!is_sum(count)) {
    return "";
  }
  if (!sums_a_mask(context, count)) {
    return "";
  }
  return count.node->primitive == Primitive::Scatter ? "the group has no member"
                                                     : "the mask selects nothing";
}

}  // namespace

std::optional<Explanation> empty_reduction(RuleContext& context) {
  std::string label;
  if (context.is_birth_at({Primitive::Reduce}) &&
      context.values().arg(context.event.place.slot, 0).size() == 0) {
    label = "reduces no element, which gives " + number(context.result());
  } else if (context.is_birth_at({Primitive::Div}) && context.zero_at_pole()) {
    label = describe_zero_count(context);
  }
  if (label.empty()) {
    return std::nullopt;
  }
  Explanation explanation{
      {.headline = "a mean or variance has too few elements to be taken over",
       .label = label + ": " + context.what_happened(),
       .advice = "Skip the term when nothing is selected, or divide a sum by a count of at least "
                 "1; for a variance, use the biased one or make sure of two elements"},
      {}};
  const std::string what =
      "the count that " + plain_name(context.trace, context.op) + " divides by";
  if (context.is(Primitive::Div)) {
    explanation.wrong_element = ignored_label(context);
    if (explanation.wrong_element) {
      explanation.advice =
          "Find out why no label of the batch is left, as when truncation cuts off every answer";
    }
    add_clamp(explanation.repairs, context.trace, context.op, context.operand_of_arg(1), what, 1,
              INFINITY);
    add_count_of_one(explanation.repairs, context);
  }
  return explanation;
}

}  // namespace nanhunt::rules
