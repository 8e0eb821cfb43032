#include <algorithm>

#include "blame/origin.h"
#include "blame/zeros.h"
#include "causes/infinite_masks.h"
#include "causes/origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

std::optional<WrongElement> wrong_element_behind_flag(Elements& elements, const Element& flag) {
  const std::optional<Element> comparison = comparison_behind(elements, flag);
  return comparison ? wrong_side_of(elements, *comparison) : std::nullopt;
}

// The comparison behind the error: in the op's own check, or in a flag that the program tested.
std::optional<Element> failed_comparison(RuleContext& context, Elements& elements) {
  const Body* body = context.replay.body(context.op);
  if (body == nullptr) {
    const std::span<const View> flags = context.trace.operands(context.op);
    const bool is_test = context.site().kind == OpKind::Fetch && flags.size() == 1 &&
                         context.trace.layout(flags.front()).size() == 1;
    return is_test ? comparison_behind(elements, elements.of(flags.front(), 0)) : std::nullopt;
  }
  for (int slot = body->input_count(); slot < body->slot_count(); ++slot) {
    if (body->node(slot).primitive == Primitive::Check) {
      if (const Mask failed = zero_elements(context.values().arg(slot, 0)); any(failed)) {
        const Place flags{context.op, body->node(slot).args[0]};
        return comparison_behind(elements, elements.of(flags, first_marked(failed)));
      }
    }
  }
  return std::nullopt;
}

// A test for equality allows one value alone, or else all but that one.
std::optional<WrongElement> refused_by(Elements& elements, const Element& test) {
  if (!elements.is(test, Primitive::Eq) && !elements.is(test, Primitive::Ne)) {
    return wrong_side_of(elements, test);
  }
  const size_t varies = elements.is_constant(elements.arg(test, 0)) ? 1 : 0;
  const Element side = elements.arg(test, varies);
  const double other = elements.at(elements.arg(test, 1 - varies));
  if (!std::isfinite(elements.at(side) - other)) {
    return std::nullopt;
  }
  return WrongElement{side, WrongElement::Kind::Outside, other,
                      elements.at(side) == other ? HUGE_VAL : other};
}

// Marks all refused elements, so that the report can give their rows: those with the same outcome,
// or for a test such as `x.min() < 0` the elements of `x`.
Event refused_elements(Elements& elements, const Element& comparison, const WrongElement& wrong) {
  const Element tested = elements.behind_copies(wrong.element);
  const double value = elements.at(tested);
  const auto shape_of = [&](const Place& place) {
    return elements.replay.body(place.op)->type(place.slot).shape;
  };
  const bool is_extreme = elements.is(tested, Primitive::Reduce) &&
                          element_count(shape_of(tested.place)) == 1 &&
                          (elements.node(tested)->combine == Combine::Min ||
                           elements.node(tested)->combine == Combine::Max);
  const Place place = is_extreme ? Place{tested.place.op, elements.node(tested)->args[0]}
                                 : Place{comparison.place.op, comparison.place.slot};
  const std::vector<double> all = elements.tensor({place}).values();
  const double outcome = elements.at(comparison);
  Mask marks(all.size());
  std::ranges::transform(all, marks.begin(), [&](double x) {
    return is_extreme ? x == value || wrong.excess(x) > 0 : x == outcome;
  });
  return {Event::Kind::Raise, place, kNone, std::move(marks)};
}

// A distribution gives the log-probability -Inf outside its support: as a fill, or as log(false).
std::optional<WrongElement> outside_support(RuleContext& context, Elements& elements) {
  if (context.event.classes() != kNegInf || context.event.only_discarded()) {
    return std::nullopt;
  }
  if (context.is_birth_at({Primitive::Constant}) && is_deliberate(context.replay, context.event)) {
    // Scores that go through a softmax are masked, not refused.
    const bool is_score = std::ranges::any_of(context.trail.next, [&](const auto& link) {
      return link.first > context.op && has_node(context.trace.body(link.first), Primitive::Exp);
    });
    const std::vector<Element> tests = comparisons_behind_fills(context, elements);
    if (is_score || tests.empty()) {
      return std::nullopt;
    }
    require_softmax_of_mask(context);
    return wrong_side_of(elements, tests.back());
  }
  if (!context.is_birth_at({Primitive::Log}) || !context.zero_at_pole() ||
      !context.values().throughout(context.node()->args[0], holds_only_zero_and_one)) {
    return std::nullopt;
  }
  for (const ZeroOrigin& zero :
       origins_of_zero(context.replay, context.arg_place(0), context.arg_position(0))) {
    const std::optional<WrongElement> wrong =
        wrong_element_behind_flag(elements, {zero.place, zero.position});
    if (wrong && is_float(elements.dtype(wrong->element))) {
      return wrong;
    }
  }
  return std::nullopt;
}

// Some libraries give NaN for a value that fails their test. This finds that test.
std::optional<Element> test_behind_nan(RuleContext& context, Elements& elements) {
  if (!context.is_birth_at({Primitive::Constant}) || context.event.classes() != kNan ||
      context.event.only_discarded()) {
    return std::nullopt;
  }
  const std::vector<Element> tests = comparisons_behind_fills(context, elements);
  return tests.empty() ? std::nullopt : std::optional(tests.back());
}

// Offers a clamp. add_origin() makes it a stopgap unless the value is only just outside.
void add_clamp_to_range(Repairs& repairs, RuleContext& context, Elements& elements,
                        const WrongElement& wrong) {
  const double value = elements.at(wrong.element);
  for (int operand = 0; operand < context.trace.ops[context.op].operand_count; ++operand) {
    const std::vector<double> values =
        context.replay.read(context.trace.operands(context.op)[operand]).values();
    if (wrong.excess(value) > 0 && std::ranges::count(values, value) > 0) {
      add_clamp(repairs, context.trace, context.op, operand,
                "that argument of " + plain_name(context.trace, context.op), wrong.low, wrong.high);
      return;
    }
  }
}

}  // namespace

std::optional<Explanation> value_out_of_range(RuleContext& context) {
  Elements elements(context.replay);
  const bool raised = context.event.kind == Event::Kind::Raise;
  const std::optional<Element> test =
      raised ? failed_comparison(context, elements) : test_behind_nan(context, elements);
  const std::optional<WrongElement> wrong =
      test ? refused_by(elements, *test) : outside_support(context, elements);
  if (!wrong) {
    return std::nullopt;
  }
  const double value = elements.at(wrong->element);
  const std::string outside = describe_outside(*wrong, value);
  Explanation explanation{
      {.headline = raised ? "a finite value lies outside the range that an op accepts"
                   : test ? "a finite value fails a test, and NaN is put in for it"
                          : "a value lies outside the support, so its log-probability is -Inf",
       .label =
           raised ? "refuses " + outside : cat("gives ", test ? "NaN" : "-Inf", " for ", outside),
       .advice = "Make the value valid where it is made: a scale by exp or softplus, a probability "
                 "by a loss on logits, and data by its own check",
       .details = {{"argument", value}, {"valid_range", std::vector{wrong->low, wrong->high}}}},
      {.wrong_element = wrong}};
  if (raised && test) {
    explanation.shown = refused_elements(elements, *test, *wrong);
  }
  if (raised && context.trace.body(context.op) != nullptr) {
    add_clamp_to_range(explanation.repairs, context, elements, *wrong);
  }
  return explanation;
}

}  // namespace nanhunt::rules
