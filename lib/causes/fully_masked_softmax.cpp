#include <algorithm>
#include <set>

#include "blame/zeros.h"
#include "causes/infinite_masks.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

// Whether the op can give a row's peak: its maximum or its logsumexp.
bool finds_peak(const Trace& trace, int op) {
  return has_node(trace.body(op), [](const Node& node) {
    return node.primitive == Primitive::Max || node.primitive == Primitive::Exp ||
           ((node.primitive == Primitive::Reduce || node.primitive == Primitive::Scan) &&
            (node.combine == Combine::Max || node.combine == Combine::Min ||
             node.combine == Combine::LogSumExp));
  });
}

// Whether `last_op` gives the peak of `value`, perhaps reshaped, clamped or selected on the way.
bool is_peak_of(const Trace& trace, int last_op, int value) {
  std::vector<int> ops = {last_op};
  // The subtraction may read a reshaped copy of the value.
  const int copier = trace.producer(value);
  const bool copied = copier != kNone && is_selection(trace, copier);
  // Nothing that ran before the value was made can be its peak.
  int earliest = copier;
  for (const View& operand : copied ? trace.operands(copier) : std::span<const View>{}) {
    earliest = std::min(earliest, trace.producer(operand.value));
  }
  std::set<int> seen;
  for (size_t next = 0; next < ops.size(); ++next) {
    for (const View& operand : trace.operands(ops[next])) {
      const bool same =
          operand.value == value ||
          (copied && std::ranges::count(trace.operands(copier), operand.value, &View::value) > 0);
      if (same && finds_peak(trace, ops[next])) {
        return true;
      }
      if (const int producer = trace.producer(operand.value);
          producer > earliest && seen.insert(producer).second) {
        ops.push_back(producer);
      }
    }
  }
  return false;
}

// Whether the NaN is -Inf - (-Inf) in x - max(x), or in the x - logsumexp(x) of a gradient.
bool subtracts_infinite_peak(RuleContext& context) {
  if (context.event.kind != Event::Kind::InfToNan || !context.is(Primitive::Sub) ||
      context.arg(0) != -HUGE_VAL || context.arg(1) != -HUGE_VAL) {
    return false;
  }
  if (context.written_op() != context.op) {
    return finds_peak(context.trace, context.written_op());
  }
  const Source peak = source_of_arg(context.replay, context.event.place, 1);
  if (peak.place.op == context.op) {
    return finds_peak(context.trace, context.op);
  }
  const int minuend = context.operand_of_arg(0);
  return peak.place.op != kNone && minuend != kNone &&
         is_peak_of(context.trace, peak.place.op,
                    context.trace.operands(context.op)[minuend].value);
}

bool recreates_infinity(RuleContext& context) {
  return context.event.kind == Event::Kind::InfRecreated ||
         (context.event.kind == Event::Kind::InfToNan && context.is(Primitive::Div) &&
          context.arg(1) == 0.0);
}

// Whether an exp of -Inf leads to the op, other than through a product with an omitted tensor.
bool follows_masked_exp(Replay& replay, int last_op) {
  const Trace& trace = replay.trace();
  std::set<int> pending = {last_op};
  while (!pending.empty()) {
    const int op = pending.extract(std::prev(pending.end())).value();
    const bool ends = !trace.extent_of_op(op).is_whole() && has_node(trace.body(op), sums_products);
    if (ends) {
      continue;
    }
    if (has_node(trace.body(op), Primitive::Exp) && may_read_mask(replay, op)) {
      return true;
    }
    trace.for_each_read(op, [&](int value) {
      if (!trace.is_leaf(value)) {
        pending.insert(trace.producer(value));
      }
    });
  }
  return false;
}

// If the op divides by a sum of exp(-Inf), or takes its log: the op with the exp. Else kNone.
int exp_of_masked_terms(RuleContext& context) {
  const std::optional<size_t> zero = context.zero_at_pole();
  if (!zero) {
    return kNone;
  }
  const Source sum = source_of_arg(context.replay, context.event.place, *zero);
  if (sum.node == nullptr || !has_node(context.trace.body(sum.place.op), Primitive::Reduce)) {
    return kNone;
  }
  // A partial trace may omit the ops that made the zero, so first try to rule this out by the
  // graph.
  if (context.trace.is_partial() && !follows_masked_exp(context.replay, sum.place.op)) {
    return kNone;
  }
  const std::vector<ZeroOrigin> origins =
      origins_of_zero(context.replay, context.arg_place(*zero), context.arg_position(*zero));
  const bool all_masked = std::ranges::all_of(origins, [&](const ZeroOrigin& origin) {
    BodyValues values(context.replay, origin.place);
    return values.body().node(origin.place.slot).primitive == Primitive::Exp &&
           values.arg(origin.place.slot, 0).at(origin.position) == -HUGE_VAL;
  });
  return all_masked && !origins.empty() ? origins.front().place.op : kNone;
}

// exp(-Inf) is finite, so the symptom's trail ends after it. This is the trail of its operands.
Trail trail_of_masks(Replay& replay, int op) {
  std::vector<TrailStart> starts;
  for (const View& operand : replay.trace().operands(op)) {
    starts.push_back({operand, classify(replay.read(operand))});
  }
  return follow_trail(replay, starts);
}

}  // namespace

std::optional<Explanation> fully_masked_softmax(RuleContext& context) {
  const int exp = exp_of_masked_terms(context);
  if (exp == kNone && !subtracts_infinite_peak(context) && !recreates_infinity(context)) {
    require_softmax_of_mask(context);
    return std::nullopt;
  }
  Explanation explanation{
      {.headline = "a row of a softmax or logsumexp is -Inf throughout",
       .label = "every element of the row is masked, so " + context.what_happened(),
       .advice = "Leave at least one element of each row unmasked, or drop such rows"},
      {}};
  const Trail masks = exp == kNone ? Trail{} : trail_of_masks(context.replay, exp);
  RuleContext with_masks(context.replay, exp == kNone ? context.trail : masks, context.event);
  relate_masks(with_masks, explanation);
  explanation.at_origin = filter_behind_masks(with_masks);
  add_finite_mask(explanation.repairs, with_masks);
  return explanation;
}

}  // namespace nanhunt::rules
