#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

bool is_sum(const Source& source) {
  using enum Primitive;
  return source.node != nullptr &&
         (source.node->primitive == Reduce || source.node->primitive == Scatter) &&
         source.node->combine == Combine::Sum;
}

// A mask is bools, or data of only 0 and 1. Activations that happen to be all 0 are none.
bool sums_a_mask(Scene& scene, const Source& sum) {
  BodyValues values(scene.replay, sum.place.op);
  const size_t summed = sum.node->primitive == Primitive::Scatter ? 1 : 0;
  const int terms = sum.node->args[summed];
  if (values.in_any_block([&] { return !holds_only_zero_and_one(values.at(terms)); })) {
    return false;
  }
  const Source source = source_of_arg(scene.replay, sum.place, summed);
  const auto has_a_one = [&] {
    return count_marked(zero_elements(values.at(terms))) < values.at(terms).size();
  };
  if (source.node == nullptr || values.in_any_block(has_a_one)) {
    return true;
  }
  return !is_inexact(scene.replay.body(source.place.op)->type(source.place.slot).dtype) ||
         source.node->primitive == Primitive::Select;
}

bool takes_labels(const Body* body) {
  return has_node(body, [](const Node& node) { return node.labels; });
}

bool sums_a_loss(const Scene& scene, const Source& total) {
  return total.place.op != kNone && takes_labels(scene.trace.body(total.place.op));
}

// A whole batch without a label is a fault of the data, which no count of 1 cures.
std::optional<Suspect> ignored_label(Scene& scene) {
  const Source total = source_of_arg(scene.replay, scene.event.place, 0);
  if (!sums_a_loss(scene, total)) {
    return std::nullopt;
  }
  Elements elements(scene.replay);
  for (const View& operand : scene.trace.operands(total.place.op)) {
    if (is_integer(scene.trace.type(operand).dtype) && scene.trace.layout(operand).size() > 0 &&
        scene.replay.read(operand).at(0) < 0) {
      return Suspect{elements.of(operand, 0), Suspect::Wrong::Outside, 0, HUGE_VAL};
    }
  }
  return std::nullopt;
}

// Empty unless the divisor is a count.
std::string describe_zero_count(Scene& scene) {
  const Source total = source_of_arg(scene.replay, scene.event.place, 0);
  const Source count = source_of_arg(scene.replay, scene.event.place, 1);
  if (scene.arg(0) != 0.0) {
    return "";
  }
  if (sums_a_loss(scene, total)) {
    return "every label is ignored or has weight 0";
  }
  if (count.node == nullptr) {
    const bool is_length =
        count.value != kNone && !is_inexact(scene.trace.values[count.value].dtype);
    return is_length && is_sum(total) ? "the length is 0" : "";
  }
  if (count.node->primitive == Primitive::Constant && count.node->value == 0.0 && is_sum(total)) {
    const Body& body = *scene.replay.body(total.place.op);
    const bool empty = element_count(body.type(total.node->args[0]).shape) == 0;
    return empty ? "there is no element" : "there is one element, and no degree of freedom";
  }
  if (!is_sum(count)) {
    return "";
  }
  if (!sums_a_mask(scene, count)) {
    return "";
  }
  return count.node->primitive == Primitive::Scatter ? "the group has no member"
                                                     : "the mask selects nothing";
}

}  // namespace

std::optional<Explanation> empty_reduction(Scene& scene) {
  std::string label;
  if (scene.is_birth_at({Primitive::Reduce}) &&
      scene.values().arg(scene.event.place.slot, 0).size() == 0) {
    label = "reduces no element, which gives " + number(scene.result());
  } else if (scene.is_birth_at({Primitive::Div}) && scene.zero_at_pole()) {
    label = describe_zero_count(scene);
  }
  if (label.empty()) {
    return std::nullopt;
  }
  Explanation explanation{
      .headline = "a mean or variance has too few elements to be taken over",
      .label = label + ": " + scene.what_happened(),
      .advice =
          "Skip the term when nothing is selected, or divide a sum by a count of at least 1; for a "
          "variance, use the biased one or make sure of two elements"};
  const std::string what = "the count that " + plain_name(scene.trace, scene.op) + " divides by";
  if (scene.is(Primitive::Div)) {
    explanation.suspect = ignored_label(scene);
    if (explanation.suspect) {
      explanation.advice =
          "Find out why no label of the batch is left, as when truncation cuts off every answer";
    }
    add_clamp(explanation.repairs, scene.trace, scene.op, scene.operand_of_arg(1), what, 1,
              INFINITY);
    add_count_of_one(explanation.repairs, scene);
  }
  return explanation;
}

}  // namespace nanhunt::rules
