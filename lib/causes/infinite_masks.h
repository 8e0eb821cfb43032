// What the causes about deliberate infinities share.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// Says where the infinities on the trail were put in.
void relate_masks(const RuleContext& context, Explanation& explanation);

// Throws Omitted if the event is a mask that may go into a softmax or logsumexp whose tensors the
// trace omits. The cause then depends on what that op makes of it.
void require_softmax_of_mask(const RuleContext& context);

// Whether -Inf is among the op's operands or constants, or may be.
bool may_read_mask(Replay& replay, int op);

// The comparisons of floats that made the trail's selects fill in their constants.
std::vector<Element> comparisons_behind_fills(const RuleContext& context, Elements& elements);

// If the model computes the mask from its own scores, as top-p does: the test that left nothing.
std::optional<OriginExplanation> filter_behind_masks(const RuleContext& context);

}  // namespace nanhunt
