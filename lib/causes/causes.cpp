#include "causes/causes.h"

#include <algorithm>

#include "causes/rules.h"

namespace nanhunt {
namespace {

struct Page {
  std::string_view id;
  std::string_view text;
};

// The pages of docs/causes, gathered by the build.
constexpr auto kPages = std::to_array<Page>({
#include "cause_pages.inc"
});

using C = CauseId;
constexpr auto kCauses = std::to_array<Cause>({
    {C::UninitialisedMemory, "uninitialised-memory", rules::uninitialised_memory, Culprit::Leaf},
    {C::LabelOutOfRange, "label-out-of-range", rules::label_out_of_range, Culprit::Index},
    {C::IndexOutOfRange, "index-out-of-range", rules::index_out_of_range, Culprit::Index},
    {C::SingularMatrix, "singular-matrix", rules::singular_matrix, Culprit::Matrix},
    {C::DegenerateSpectrum, "degenerate-spectrum", rules::degenerate_spectrum, Culprit::Matrix},
    {C::InfeasibleAlignment, "infeasible-alignment", rules::infeasible_alignment, Culprit::Formula},
    {C::ValueOutOfRange, "value-out-of-range", rules::value_out_of_range, Culprit::Value},
    {C::FullyMaskedSoftmax, "fully-masked-softmax", rules::fully_masked_softmax, Culprit::Formula},
    {C::UnsafeWhere, "unsafe-where", rules::unsafe_where, Culprit::Formula},
    {C::MaskedMultiply, "masked-multiply", rules::masked_multiply, Culprit::Formula},
    {C::NonfiniteInput, "nonfinite-input", rules::nonfinite_input, Culprit::Leaf},
    {C::NonfiniteState, "nonfinite-state", rules::nonfinite_state, Culprit::Leaf},
    {C::KernelMismatch, "kernel-mismatch", rules::kernel_mismatch, Culprit::Kernel},
    {C::Divergence, "divergence", rules::divergence, Culprit::Run},
    {C::ProdGradientAtZero, "prod-gradient-at-zero", rules::prod_gradient_at_zero,
     Culprit::Formula},
    {C::CustomGradient, "custom-gradient", rules::custom_gradient, Culprit::Formula},
    {C::InfiniteMaskArithmetic, "infinite-mask-arithmetic", rules::infinite_mask_arithmetic,
     Culprit::Formula},
    {C::EmptyReduction, "empty-reduction", rules::empty_reduction, Culprit::Formula},
    {C::ExplodingGradient, "exploding-gradient", rules::exploding_gradient, Culprit::Formula},
    {C::LowPrecisionOverflow, "low-precision-overflow", rules::low_precision_overflow,
     Culprit::Value},
    {C::LowPrecisionUnderflow, "low-precision-underflow", rules::low_precision_underflow,
     Culprit::Value},
    {C::SingularGradient, "singular-gradient", rules::singular_gradient, Culprit::Value},
    {C::ExpOverflow, "exp-overflow", rules::exp_overflow, Culprit::Value},
    {C::LogOfNonpositive, "log-of-nonpositive", rules::log_of_nonpositive, Culprit::Value},
    {C::DivideByZero, "divide-by-zero", rules::divide_by_zero, Culprit::Value},
    {C::DomainError, "domain-error", rules::domain_error, Culprit::Value},
    {C::Overflow, "overflow", rules::overflow, Culprit::Value},
    {C::LearningRateJump, "learning-rate-jump", nullptr, Culprit::Run, rules::learning_rate_jump},
    {C::StaleSecondMoment, "stale-second-moment", nullptr, Culprit::Run,
     rules::stale_second_moment},
    {C::OutlierRows, "outlier-rows", nullptr, Culprit::Value, rules::outlier_rows},
    {C::AttentionLogitGrowth, "attention-logit-growth", nullptr, Culprit::Run,
     rules::attention_logit_growth},
    {C::Unknown, "unknown", rules::unknown, Culprit::Unexplained, rules::unknown_spike},
});

constexpr bool has_every_row() {
  for (size_t i = 0; i < kCauses.size(); ++i) {
    if (static_cast<size_t>(kCauses[i].id) != i) {
      return false;
    }
  }
  return kCauses.back().id == C::Unknown;
}
static_assert(has_every_row());

}  // namespace

bool Cause::is_among(std::initializer_list<CauseId> ids) const {
  return std::ranges::count(ids, id) > 0;
}

std::span<const Cause> all_causes() {
  return kCauses;
}

const Cause& info(CauseId id) {
  return kCauses[static_cast<size_t>(id)];
}

const Cause& cause_of(const Finding& finding) {
  const auto* cause = std::ranges::find(kCauses, finding.cause, &Cause::name);
  return cause == kCauses.end() ? kCauses.back() : *cause;
}

std::string_view page_of(std::string_view name) {
  const auto* page = std::ranges::find(kPages, name, &Page::id);
  return page == kPages.end() ? "" : page->text;
}

void Diagnosis::state(Finding& finding) const {
  finding.cause = cause->name;
  static_cast<Description&>(finding) = explanation;
}

Diagnosis undecided(RuleContext& context, const std::string& doubt) {
  Explanation explanation{
      {.headline = "NaN or Inf was born here",
       .advice =
           "Naming the cause needs tensors that the trace omits: record the step again with a "
           "larger max_trace_bytes",
       .limits = {doubt + " without tensors that the trace omits"}},
      {}};
  try {
    explanation.label = context.what_happened();
  } catch (const Unavailable&) {
    explanation.label.clear();
  }
  return {&info(C::Unknown), std::move(explanation)};
}

Diagnosis name_cause(RuleContext& context) {
  for (const Cause& cause : kCauses) {
    if (cause.recognise == nullptr) {
      continue;
    }
    try {
      if (std::optional<Explanation> explanation = cause.recognise(context)) {
        if (cause.blames(Culprit::Value) && !explanation->wrong_element) {
          explanation->wrong_element = context.wrong_element();
        }
        return {&cause, std::move(*explanation)};
      }
    } catch (const LimitMet& limit) {
      return {&info(C::Unknown),
              {{.headline = "NaN or Inf was born here",
                .label = context.what_happened(),
                .advice = cat("It may be ", cause.name,
                              "; see its operands with `nanhunt show --op ", context.op, "`"),
                .limits = {limit.what()}},
               {}}};
    } catch (const Omitted&) {
      return undecided(context, cat("`", cause.name, "` can be neither shown nor ruled out"));
    } catch (const Unavailable&) {
      // This rule might have fitted, so a later one would be a guess.
      break;
    }
  }
  return {&info(C::Unknown),
          {{.headline = "NaN or Inf was born here",
            .advice = "Naming the cause needs values that only a full replay gives"},
           {}}};
}

void name_cause(SpikeContext& context, Finding& finding) {
  for (const Cause& cause : kCauses) {
    std::optional<SpikeExplanation> found;
    try {
      found = cause.recognise_spike == nullptr ? std::nullopt : cause.recognise_spike(context);
    } catch (const Unavailable& unavailable) {
      context.leave_open(cause.name, unavailable.what());
    }
    if (found) {
      found->explanation.limits = context.limits;
      Diagnosis{&cause, found->explanation}.state(finding);
      found->state(context.trace, finding);
      return;
    }
  }
}

}  // namespace nanhunt
