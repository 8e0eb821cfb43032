// One rule for each cause, in the file of the same name. A rule gives nothing where it does not
// fit.
#pragma once

#include "causes/repairs.h"
#include "causes/spike_context.h"

namespace nanhunt::rules {

std::optional<Explanation> label_out_of_range(RuleContext& context);
std::optional<Explanation> index_out_of_range(RuleContext& context);
std::optional<Explanation> singular_matrix(RuleContext& context);
std::optional<Explanation> degenerate_spectrum(RuleContext& context);
std::optional<Explanation> infeasible_alignment(RuleContext& context);
std::optional<Explanation> unsafe_where(RuleContext& context);
std::optional<Explanation> masked_multiply(RuleContext& context);
std::optional<Explanation> nonfinite_input(RuleContext& context);
std::optional<Explanation> nonfinite_state(RuleContext& context);
std::optional<Explanation> kernel_mismatch(RuleContext& context);
std::optional<Explanation> divergence(RuleContext& context);
std::optional<Explanation> prod_gradient_at_zero(RuleContext& context);
std::optional<Explanation> custom_gradient(RuleContext& context);
std::optional<Explanation> fully_masked_softmax(RuleContext& context);
std::optional<Explanation> infinite_mask_arithmetic(RuleContext& context);
std::optional<Explanation> empty_reduction(RuleContext& context);
std::optional<Explanation> low_precision_overflow(RuleContext& context);
std::optional<Explanation> low_precision_underflow(RuleContext& context);
std::optional<Explanation> singular_gradient(RuleContext& context);
std::optional<Explanation> exp_overflow(RuleContext& context);
std::optional<Explanation> log_of_nonpositive(RuleContext& context);
std::optional<Explanation> divide_by_zero(RuleContext& context);
std::optional<Explanation> domain_error(RuleContext& context);
std::optional<Explanation> overflow(RuleContext& context);
std::optional<Explanation> uninitialised_memory(RuleContext& context);
std::optional<Explanation> value_out_of_range(RuleContext& context);
std::optional<Explanation> exploding_gradient(RuleContext& context);
std::optional<Explanation> unknown(RuleContext& context);

std::optional<SpikeExplanation> learning_rate_jump(SpikeContext& context);
std::optional<SpikeExplanation> stale_second_moment(SpikeContext& context);
std::optional<SpikeExplanation> outlier_rows(SpikeContext& context);
std::optional<SpikeExplanation> attention_logit_growth(SpikeContext& context);
std::optional<SpikeExplanation> unknown_spike(SpikeContext& context);

}  // namespace nanhunt::rules
