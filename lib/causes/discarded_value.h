// What unsafe-where and masked-multiply share: a bad value that was meant to be discarded.
#pragma once

#include "causes/context.h"

namespace nanhunt {

// The product with a zero that was meant to discard the event's elements. Null if any of them also
// reaches the symptom directly.
const MaskedProduct* discarding_product(const RuleContext& context);

// Points the report at that product, and has the proof make it harmless. Throws Omitted.
Explanation explain_discarded(RuleContext& context, const MaskedProduct& masked);

// The forward op that made the bad value, or that first read it.
int first_op_on_branch(const RuleContext& context);

}  // namespace nanhunt
