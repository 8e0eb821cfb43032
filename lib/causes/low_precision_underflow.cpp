#include <algorithm>

#include "blame/zeros.h"
#include "causes/origins.h"
#include "causes/repairs.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

// Whether the zero is a difference of two terms that were rounded before.
bool cancels(Elements& elements, const OriginPath& path) {
  return std::ranges::any_of(path.elements, [&](const WrongElement& wrong) {
    const Element& element = wrong.element;
    return (elements.is(element, Primitive::Add) || elements.is(element, Primitive::Sub)) &&
           elements.at(element) == 0 && elements.at(elements.arg(element, 0)) != 0;
  });
}

bool has_narrow_floats(const Trace& trace) {
  return std::ranges::any_of(trace.values,
                             [](const ValueInfo& value) { return is_narrow_float(value.dtype); });
}

// Throws Omitted if the search for a rounding may have ended only because a partial trace lacks
// tensors: the zero was made in an omitted op, or by cancelling terms that one had rounded.
void require_whole_search(RuleContext& context, size_t zero) {
  const Trace& trace = context.trace;
  const auto hides_rounding = [&](const View& operand) {
    return is_narrow_float(trace.type(operand).dtype) && !trace.is_leaf(operand.value) &&
           computable_extent(trace, operand.value).is_empty();
  };
  for (const ZeroOrigin& origin :
       origins_of_zero(context.replay, context.arg_place(zero), context.arg_position(zero))) {
    const Primitive maker = trace.body(origin.place.op)->node(origin.place.slot).primitive;
    if ((maker == Primitive::Add || maker == Primitive::Sub) &&
        std::ranges::any_of(trace.operands(origin.place.op), hides_rounding)) {
      throw Omitted();
    }
  }
}

std::optional<double> lost_epsilon(const Body& body, const DTypeInfo& type) {
  for (const Node& node : body.nodes()) {
    if (node.primitive == Primitive::Constant && node.value.real() > 0 &&
        node.value.real() < type.smallest) {
      return node.value.real();
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Explanation> low_precision_underflow(RuleContext& context) {
  const std::optional<size_t> zero = context.zero_at_pole();
  if (!zero) {
    return std::nullopt;
  }
  Elements elements(context.replay);
  const OriginSearch search = find_rounding(elements, *context.wrong_element());
  if (search.met_limit) {
    throw LimitMet(cat("the search for a rounding stopped after ", kMostOriginSteps, " elements"));
  }
  if (!search.path && context.trace.is_partial() && has_narrow_floats(context.trace)) {
    require_whole_search(context, *zero);
  }
  if (!search.path || !is_narrow_float(elements.dtype(search.path->origin().element))) {
    return std::nullopt;
  }
  const bool is_difference = cancels(elements, *search.path);
  if (is_difference && context.in_gradient()) {
    return std::nullopt;  // The derivative has the same pole in float32, only a little further on.
  }
  const Element& origin = search.path->origin().element;
  const DType dtype = elements.dtype(origin);
  const DTypeInfo& type = info(dtype);
  Explanation explanation{
      {.headline = cat("a small value rounds to 0 in ", type.name),
       .label = context.what_happened(),
       .advice = is_difference
                     ? cat("Near 1, ", type.name, " has steps of ", number(type.epsilon),
                           ": take this difference, and what leads to it, in float32")
                     : cat("The smallest positive ", type.name, " is ", number(type.smallest),
                           ": use a larger epsilon, or float32 here"),
       .details = {{"smallest", type.smallest}}},
      {.at_origin = explain_origin(elements, *search.path, context.event)}};
  Repairs repairs;
  if (const std::optional<double> epsilon =
          lost_epsilon(*context.replay.body(origin.place.op), type)) {
    add_larger_epsilon(repairs, context.trace, origin.place.op, *epsilon, dtype);
  }
  Repairs& at_origin = explanation.at_origin->repairs;
  at_origin.insert(at_origin.begin(), repairs.begin(), repairs.end());
  return explanation;
}

}  // namespace nanhunt::rules
