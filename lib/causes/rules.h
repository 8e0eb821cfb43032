// One rule for each cause, in the file of the same name. A rule gives nothing where it does not
// fit.
#pragma once

#include "causes/repairs.h"
#include "causes/spike_scene.h"

namespace nanhunt::rules {

std::optional<Explanation> label_out_of_range(Scene& scene);
std::optional<Explanation> index_out_of_range(Scene& scene);
std::optional<Explanation> singular_matrix(Scene& scene);
std::optional<Explanation> degenerate_spectrum(Scene& scene);
std::optional<Explanation> infeasible_alignment(Scene& scene);
std::optional<Explanation> unsafe_where(Scene& scene);
std::optional<Explanation> masked_multiply(Scene& scene);
std::optional<Explanation> nonfinite_input(Scene& scene);
std::optional<Explanation> nonfinite_state(Scene& scene);
std::optional<Explanation> kernel_mismatch(Scene& scene);
std::optional<Explanation> divergence(Scene& scene);
std::optional<Explanation> prod_gradient_at_zero(Scene& scene);
std::optional<Explanation> custom_gradient(Scene& scene);
std::optional<Explanation> fully_masked_softmax(Scene& scene);
std::optional<Explanation> infinite_mask_arithmetic(Scene& scene);
std::optional<Explanation> empty_reduction(Scene& scene);
std::optional<Explanation> low_precision_overflow(Scene& scene);
std::optional<Explanation> low_precision_underflow(Scene& scene);
std::optional<Explanation> singular_gradient(Scene& scene);
std::optional<Explanation> exp_overflow(Scene& scene);
std::optional<Explanation> log_of_nonpositive(Scene& scene);
std::optional<Explanation> divide_by_zero(Scene& scene);
std::optional<Explanation> domain_error(Scene& scene);
std::optional<Explanation> overflow(Scene& scene);
std::optional<Explanation> uninitialised_memory(Scene& scene);
std::optional<Explanation> value_out_of_range(Scene& scene);
std::optional<Explanation> exploding_gradient(Scene& scene);
std::optional<Explanation> unknown(Scene& scene);

std::optional<SpikeExplanation> learning_rate_jump(SpikeScene& scene);
std::optional<SpikeExplanation> stale_second_moment(SpikeScene& scene);
std::optional<SpikeExplanation> outlier_rows(SpikeScene& scene);
std::optional<SpikeExplanation> attention_logit_growth(SpikeScene& scene);
std::optional<SpikeExplanation> unknown_spike(SpikeScene& scene);

}  // namespace nanhunt::rules
