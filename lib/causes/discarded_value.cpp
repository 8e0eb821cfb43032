#include "causes/discarded_value.h"

#include <algorithm>
#include <set>

#include "blame/trail_gap.h"

namespace nanhunt {

namespace {

// Whether the op at fault takes the log of a softmax or a sigmoid that has rounded to 0 or 1, or of
// a probability that has rounded to just below 0.
bool logs_lost_probability(const RuleContext& context) {
  const int op = context.written_op();
  const Body* body = op == kNone ? nullptr : context.replay.body(op);
  for (int slot = body == nullptr ? 0 : body->input_count();
       body != nullptr && slot < body->slot_count(); ++slot) {
    const Primitive primitive = body->node(slot).primitive;
    if (primitive != Primitive::Log && primitive != Primitive::Log1p) {
      continue;
    }
    Elements elements(context.replay);
    for (const int block : BodyValues(context.replay, op).blocks()) {
      const Place place{op, slot, block};
      const Mask classes = classify(elements.tensor({place}));
      if (any(classes)) {
        const int64_t at = first_marked(classes);
        const Element argument = elements.arg({place, at}, 0);
        const double excess = info(primitive).maths.low - elements.at(argument);
        return classes[at] == kNegInf ? has_saturated(elements, argument)
                                      : excess <= 4 * info(elements.dtype(argument)).epsilon;
      }
    }
  }
  return false;
}

}  // namespace

const MaskedProduct* discarding_product(const RuleContext& context) {
  if (!context.event.only_discarded() || context.trail.masked_products.empty()) {
    return nullptr;
  }
  std::set<int> onward;
  int op = context.event.kind == Event::Kind::Leaf
               ? context.trail.first_reader.at(context.event.value)
               : context.op;
  for (; op != kNone; op = context.trail.next.at(op)) {
    onward.insert(op);
  }
  // Prefer a product in the gradient of the op at fault, then one on its path to the symptom.
  const auto rank = [&](const MaskedProduct& masked) {
    const int forward = context.trace.ops[masked.place.op].forward;
    return std::tuple(forward != kNone && forward == first_op_on_branch(context),
                      onward.contains(masked.place.op), masked.place.op >= context.op);
  };
  const MaskedProduct& masked = *std::ranges::max_element(context.trail.masked_products, {}, rank);
  // In a cross-entropy, the zeros come from one-hot targets or a class index. They are no mask, and
  // the fault is the log's.
  const bool is_guard = has_node(context.trace.body(masked.selection), Primitive::Select) &&
                        !has_node(context.trace.body(masked.selection), Primitive::Gather);
  return !is_guard && logs_lost_probability(context) ? nullptr : &masked;
}

Explanation explain_discarded(RuleContext& context, const MaskedProduct& masked) {
  // Bad elements beyond an excerpt may be ones that nothing discards. But if a forward value spoils
  // only the gradient, the finite loss shows that all of them were discarded.
  const bool spoils_only_gradient =
      !context.in_gradient() && context.trace.site(masked.place.op).phase == Phase::Backward;
  if (!spoils_only_gradient && has_bad_beyond_excerpt(context.replay, context.event)) {
    throw Omitted();
  }
  Explanation explanation{{.headline = ""},
                          {.shown = Event{Event::Kind::Birth, masked.place, kNone, masked.elements,
                                          masked.other_blocks}}};
  for (const MaskedProduct& other : context.trail.masked_products) {
    if (context.trace.same_call(other.selection, masked.selection)) {
      explanation.also_scrub.push_back(other.place.op);
    }
  }
  if (context.event.kind == Event::Kind::Leaf) {
    const Input* input = input_of(context.trace, context.event.value);
    const std::string name =
        input == nullptr ? "a tensor from outside the step" : "`" + input->name + "`";
    explanation.label = "computes with NaN or Inf from " + name;
    explanation.notes.push_back("the bad value was already in " + name);
  }
  return explanation;
}

int first_op_on_branch(const RuleContext& context) {
  if (context.event.kind != Event::Kind::Leaf) {
    return context.written_op();
  }
  const int reader = context.trail.first_reader.at(context.event.value);
  const int forward = context.trace.ops[reader].forward;
  return forward == kNone ? reader : forward;
}

}  // namespace nanhunt
