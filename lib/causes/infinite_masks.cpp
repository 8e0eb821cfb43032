#include "causes/infinite_masks.h"

#include <algorithm>

#include "blame/recorded_trail.h"
#include "causes/origins.h"

namespace nanhunt {

void relate_masks(const RuleContext& context, Explanation& explanation) {
  for (const Event& event : context.trail.events) {
    if (!is_deliberate(context.replay, event)) {
      continue;
    }
    if (event.kind != Event::Kind::Leaf) {
      context.relate(explanation.related, "mask", event.place.op, "puts the infinity in");
    } else if (const Input* input = input_of(context.trace, event.value)) {
      explanation.notes.push_back("the infinity comes from `" + input->name + "`");
    }
    return;
  }
}

bool may_read_mask(Replay& replay, int op) {
  const Trace& trace = replay.trace();
  const auto is_masked = [&](const View& operand) {
    const std::optional<Counts> counts = trace.is_leaf(operand.value)
                                             ? counts_of_leaf(replay, operand.value)
                                             : replay.known_counts(operand.value);
    return is_inexact(trace.type(operand).dtype) && (!counts || counts->neginf > 0);
  };
  return std::ranges::any_of(trace.operands(op), is_masked) ||
         has_node(trace.body(op), [](const Node& node) { return node.value.real() == -HUGE_VAL; });
}

void require_softmax_of_mask(const RuleContext& context) {
  const Trace& trace = context.trace;
  if (!trace.is_partial() || !is_deliberate(context.replay, context.event)) {
    return;
  }
  for (int op = context.op + 1; op < trace.op_count(); ++op) {
    if (!trace.extent_of_op(op).is_whole() && has_node(trace.body(op), Primitive::Exp) &&
        may_read_mask(context.replay, op)) {
      throw Omitted();
    }
  }
}

std::vector<Element> comparisons_behind_fills(const RuleContext& context, Elements& elements) {
  std::vector<Element> found;
  for (const Event& fill : context.trail.fills) {
    const Element condition = elements.arg({fill.place, first_marked(fill.marks)}, 0);
    const std::optional<Element> comparison = comparison_behind(elements, condition);
    if (comparison && is_float(elements.arg_tensor(*comparison, 0).dtype) &&
        wrong_side_of(elements, *comparison)) {
      found.push_back(*comparison);
    }
  }
  return found;
}

std::optional<OriginExplanation> filter_behind_masks(const RuleContext& context) {
  const std::vector<bool> learned = computed_from(context.trace, InputRole::Parameter);
  // A trace without parameters takes a model's results as inputs, so any float may be a score.
  const bool has_model =
      std::ranges::count(context.trace.inputs, InputRole::Parameter, &Input::role) > 0;
  Elements elements(context.replay);
  for (const Element& comparison : comparisons_behind_fills(context, elements)) {
    const int op = comparison.place.op;
    if (op == context.op || (has_model && !learned[context.trace.results(op).front().view.value])) {
      continue;
    }
    BodyValues values(context.replay, comparison.place);
    OriginExplanation at_origin{
        origin_at(context.trace, OriginKind::Op, op),
        "Correct this test, so that it leaves at least one element of each row"};
    at_origin.origin.label = "masks the whole row, as in " +
                             expression_at(values, comparison.place.slot, comparison.position);
    at_origin.make_ordinary = [node = elements.node(comparison), op](Editor& editor) {
      return editor.change_nodes(
          {op}, [node](const Node& other) { return &other == node; },
          [](NodeBuilder& nodes, int slot) { return nodes.apply(Primitive::Not, {slot}); });
    };
    return at_origin;
  }
  return std::nullopt;
}

}  // namespace nanhunt
