#include <algorithm>
#include <numeric>

#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

// Another batch may well give values this many times larger.
constexpr double kNearLimit = 8;

// The bad element, with its op computed in float32.
std::optional<double> result_in_float32(RuleContext& context) {
  WhatIf what_if = context.replay.edits();
  if (!Editor(context.trace, what_if).widen({context.op}, DType::Float32)) {
    return std::nullopt;
  }
  Replay wide(context.replay.root(), std::move(what_if));
  // Widening keeps the numbers of the slots and blocks.
  return BodyValues(wide, context.event.place).at(context.event.place.slot).at(context.position);
}

bool casts_own_constant(const RuleContext& context) {
  const Source source = source_of_arg(context.replay, context.event.place, 0);
  return source.node != nullptr && source.node->primitive == Primitive::Constant &&
         source.place.op == context.op;
}

// Gradients are linear in the loss scale, so a float32 replay shows by how much it is too large. No
// scale helps if what overflows is a factor made from forward values alone, such as 3x².
void advise_on_loss_scale(RuleContext& context, Explanation& explanation) {
  const Trace& trace = context.trace;
  const GradientFlow flow(trace);
  if (!context.replay.has_run() ||
      !flow.slots(context.op, context.values().body())[context.event.place.slot]) {
    return;
  }
  std::vector<int> backward;
  for (int op = 0; op < trace.op_count(); ++op) {
    if (trace.site(op).phase == Phase::Backward) {
      backward.push_back(op);
    }
  }
  WhatIf what_if = context.replay.edits();
  Editor(trace, what_if).widen(backward, DType::Float32);
  Replay wide(context.replay.root(), std::move(what_if));
  wide.run();
  double excess = 1;
  for (const int op : backward) {
    const Body* body = trace.body(op);
    for (size_t i = 0; body != nullptr && i < trace.results(op).size(); ++i) {
      const View& result = trace.results(op)[i].view;
      const DType dtype = trace.type(result).dtype;
      const std::optional<Counts>& counts = wide.counts(result.value);
      if (!counts || !is_narrow_float(dtype) || counts->max_abs <= info(dtype).largest) {
        continue;
      }
      if (!flow.slots(op, *body)[body->outputs()[i]]) {
        return;
      }
      excess = std::max(excess, counts->max_abs / info(dtype).largest);
    }
  }
  if (excess == 1) {
    return;  // The value overflowed inside its op, where nothing measured it.
  }
  const double divisor = std::exp2(std::ceil(std::log2(excess)));
  explanation.details["divide_loss_scale_by"] = divisor;
  explanation.notes.push_back(cat("with a loss scale ", number(divisor),
                                  " times smaller, every gradient of this step would have fitted"));
  explanation.advice = "Use a dynamic loss scale, which skips such a step and backs off";
}

// With this layer in float32, another batch would overflow in the next one near the limit. So name
// them all.
void advise_on_layers(RuleContext& context, Explanation& explanation) {
  const Trace& trace = context.trace;
  if (!context.replay.has_run() || context.site().scope.empty()) {
    return;
  }
  std::vector<int> all(trace.op_count());
  std::iota(all.begin(), all.end(), 0);
  WhatIf what_if = context.replay.edits();
  Editor(trace, what_if).widen(all, DType::Float32);
  Replay wide(context.replay.root(), std::move(what_if));
  wide.run();
  const DTypeInfo& type = info(context.dtype());
  const auto size_of = [&](const View& view) {
    const std::optional<Counts>& counts = wide.counts(view.value);
    const bool counts_here = counts && trace.type(view).dtype == context.dtype();
    return counts_here ? counts->max_abs : 0;
  };
  const auto is_near = [&](const View& view) { return kNearLimit * size_of(view) > type.largest; };
  // A mask's fill is at the limit on purpose, and so is all that is computed from it.
  const auto is_fill = [&](double size) { return std::fabs(size / type.largest - 1) < 0.01; };
  std::vector<std::string> layers;
  std::vector<double> sizes;
  for (const int op : all) {
    const Site& site = trace.site(op);
    if (site.phase != Phase::Forward || site.scope.empty() || trace.results(op).empty()) {
      continue;
    }
    const View& result = trace.results(op).front().view;
    const bool grows = is_near(result) && std::ranges::none_of(trace.operands(op), is_near);
    if (is_fill(size_of(result)) && op != context.op) {
      continue;
    }
    if (const auto known = std::ranges::find(layers, site.scope); known != layers.end()) {
      double& size = sizes[known - layers.begin()];
      size = std::max(size, size_of(result));
    } else if (grows || op == context.op) {
      layers.push_back(site.scope);
      sizes.push_back(size_of(result));
    }
  }
  std::vector<std::string> quoted;
  quoted.reserve(layers.size());
  for (size_t i = 0; i < layers.size(); ++i) {
    quoted.push_back(cat("`", layers[i], "` (", number(std::round(sizes[i])), ")"));
  }
  explanation.details["layers_near_limit"] = layers;
  explanation.details["their_largest_values"] = sizes;
  if (layers.size() > 1) {
    explanation.notes.push_back(cat(layers.size(), " layers come within a factor of ", kNearLimit,
                                    " of that: ", listed(quoted, quoted.size())));
  }
  explanation.advice =
      cat("Use bfloat16, which has the range of float32, or keep ",
          layers.size() > 1 ? "all those layers" : "`" + context.site().scope + "`", " in float32");
}

}  // namespace

std::optional<Explanation> low_precision_overflow(RuleContext& context) {
  if (!context.overflowed() || !is_narrow_float(context.dtype())) {
    return std::nullopt;
  }
  const std::optional<double> wide = result_in_float32(context);
  if (!wide || !std::isfinite(*wide)) {
    return std::nullopt;
  }
  const DTypeInfo& type = info(context.dtype());
  Explanation explanation{
      {.headline = cat("a value is too large for ", type.name, ", though finite in float32"),
       .label =
           cat(number(*wide), " is beyond ", number(type.largest), ", the largest ", type.name),
       .advice =
           "Scale the values down before this op, or use bfloat16, which has the range of float32",
       .details = {{"float32_value", *wide}, {"largest", type.largest}}},
      {}};
  if (context.in_gradient()) {
    advise_on_loss_scale(context, explanation);
  } else if (context.site().phase == Phase::Forward && context.dtype() == DType::Float16) {
    advise_on_layers(context, explanation);
  }
  if (context.is(Primitive::Constant) ||
      (context.is(Primitive::Convert) && casts_own_constant(context))) {
    add_smaller_constant(explanation.repairs, context, *wide);
  }
  add_widening(explanation.repairs, context, {context.written_op()});
  return explanation;
}

}  // namespace nanhunt::rules
