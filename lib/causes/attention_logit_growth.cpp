#include "blame/elements.h"
#include "causes/origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<SpikeExplanation> attention_logit_growth(SpikeContext& context) {
  const std::optional<GrownAttention>& grown = context.grown_attention();
  // A sudden jump of the loss is blamed on the batch, unless taking back the last update removes
  // it.
  if (!grown || !(grown->has_harmed || context.removes_rise(context.taken_back().loss))) {
    return std::nullopt;
  }
  const Attention& attention = grown->attention;
  SpikeExplanation found{
      .explanation = {{.headline =
                           "the scores of an attention have grown until its softmax saturates",
                       .label = cat("scores reach ", roughly(attention.largest_score), ", and ",
                                    std::lround(100 * attention.saturated),
                                    "% of the rows give one key nearly all their weight"),
                       .advice = "Normalise the queries and keys (QK-norm) or cap the scores; a "
                                 "lower learning rate or weight decay slows the growth",
                       .details = {{"largest_score", attention.largest_score},
                                   {"saturated_share", attention.saturated}}},
                      {}},
      .op = attention.op,
      .confirmed = {std::nullopt,
                    "the growth lies in earlier steps, which the trace does not hold"}};
  if (const std::optional<WeightGrowth>& growth = grown->growth) {
    const Input& weights = *growth->weights;
    OriginExplanation at_origin{origin_at(context.trace, OriginKind::State,
                                          first_reader_of(context.trace, weights.view.value)),
                                found.explanation.advice};
    at_origin.origin.name = weights.name;
    at_origin.origin.value = growth->now;
    at_origin.origin.step = growth->first_step;
    at_origin.origin.label = cat("the norm of `", weights.name, "` has grown from ",
                                 roughly(growth->first), " to ", roughly(growth->now));
    at_origin.origin.confirmed = found.confirmed;
    found.explanation.at_origin = std::move(at_origin);
  }
  return found;
}

}  // namespace nanhunt::rules
