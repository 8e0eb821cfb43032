// Declares the rule of each cause. A rule gives nothing where its cause does not fit.
//
// It matches on primitives and values, never on an op's name or on source text. If a partial trace
// lacks what would decide, it throws Omitted: giving nothing would let a later cause be named.
#pragma once

#include "causes/repairs.h"
#include "causes/spike_context.h"

namespace nanhunt::rules {

#define CAUSE(Id, name, rule, culprit) std::optional<Explanation> rule(RuleContext& context);
#define SPIKE_CAUSE(Id, name, rule, culprit) \
  std::optional<SpikeExplanation> rule(SpikeContext& context);
#include "causes/causes.inc"

std::optional<Explanation> unknown(RuleContext& context);
std::optional<SpikeExplanation> unknown_spike(SpikeContext& context);

}  // namespace nanhunt::rules
