// What the causes about deliberate infinities share.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// Says where the infinities on the trail were put in.
void relate_masks(const RuleContext& context, Explanation& explanation);

// The comparisons of floats that made the trail's selects fill in their constants.
std::vector<Element> comparisons_behind_fills(const RuleContext& context, Elements& elements);

// A mask that the model computes from its own scores, as top-p does, is meant to leave something.
std::optional<OriginExplanation> filter_behind_masks(const RuleContext& context);

}  // namespace nanhunt
