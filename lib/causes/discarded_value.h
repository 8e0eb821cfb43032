// What unsafe-where and masked-multiply share: a bad value that was meant to be discarded.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// Where the context's elements meet a discarding zero, if all of them do so on their way. Else
// null.
const MaskedProduct* discarding_product(const RuleContext& context);

// Points at the meeting, and has the proof scrub it.
Explanation explain_discarded(RuleContext& context, const MaskedProduct& masked);

// The forward op that made the bad value, or that first read it.
int first_op_on_branch(const RuleContext& context);

}  // namespace nanhunt
