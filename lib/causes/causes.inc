// The table of causes, in the order of precedence: where several fit, the first is named. The last
// cause, `unknown`, fits everything and needs no row.
//
//   CAUSE(CauseId, name in reports and of its page, function in the file of that name, Culprit)
//
// The rule of a CAUSE takes a RuleContext, and that of a SPIKE_CAUSE a SpikeContext. Define both
// macros before including this file.

CAUSE(UninitialisedMemory, "uninitialised-memory", uninitialised_memory, Leaf)
CAUSE(LabelOutOfRange, "label-out-of-range", label_out_of_range, Index)
CAUSE(IndexOutOfRange, "index-out-of-range", index_out_of_range, Index)
CAUSE(SingularMatrix, "singular-matrix", singular_matrix, Matrix)
CAUSE(DegenerateSpectrum, "degenerate-spectrum", degenerate_spectrum, Matrix)
CAUSE(InfeasibleAlignment, "infeasible-alignment", infeasible_alignment, Formula)
CAUSE(ValueOutOfRange, "value-out-of-range", value_out_of_range, Value)
CAUSE(FullyMaskedSoftmax, "fully-masked-softmax", fully_masked_softmax, Formula)
CAUSE(UnsafeWhere, "unsafe-where", unsafe_where, Formula)
CAUSE(MaskedMultiply, "masked-multiply", masked_multiply, Formula)
CAUSE(NonfiniteInput, "nonfinite-input", nonfinite_input, Leaf)
CAUSE(NonfiniteState, "nonfinite-state", nonfinite_state, Leaf)
CAUSE(KernelMismatch, "kernel-mismatch", kernel_mismatch, Kernel)
CAUSE(Divergence, "divergence", divergence, Run)
CAUSE(ProdGradientAtZero, "prod-gradient-at-zero", prod_gradient_at_zero, Formula)
CAUSE(CustomGradient, "custom-gradient", custom_gradient, Formula)
CAUSE(InfiniteMaskArithmetic, "infinite-mask-arithmetic", infinite_mask_arithmetic, Formula)
CAUSE(EmptyReduction, "empty-reduction", empty_reduction, Formula)
CAUSE(ExplodingGradient, "exploding-gradient", exploding_gradient, Formula)
CAUSE(LowPrecisionOverflow, "low-precision-overflow", low_precision_overflow, Value)
CAUSE(LowPrecisionUnderflow, "low-precision-underflow", low_precision_underflow, Value)
CAUSE(SingularGradient, "singular-gradient", singular_gradient, Value)
CAUSE(ExpOverflow, "exp-overflow", exp_overflow, Value)
CAUSE(LogOfNonpositive, "log-of-nonpositive", log_of_nonpositive, Value)
CAUSE(DivideByZero, "divide-by-zero", divide_by_zero, Value)
CAUSE(DomainError, "domain-error", domain_error, Value)
CAUSE(Overflow, "overflow", overflow, Value)

SPIKE_CAUSE(LearningRateJump, "learning-rate-jump", learning_rate_jump, Run)
SPIKE_CAUSE(StaleSecondMoment, "stale-second-moment", stale_second_moment, Run)
SPIKE_CAUSE(OutlierRows, "outlier-rows", outlier_rows, Value)
SPIKE_CAUSE(AttentionLogitGrowth, "attention-logit-growth", attention_logit_growth, Run)

#undef CAUSE
#undef SPIKE_CAUSE
