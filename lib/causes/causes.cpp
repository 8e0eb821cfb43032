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

// Where several fit, the first wins. The last fits everything.
constexpr auto kCauses = std::to_array<Cause>({
    {"label-out-of-range", rules::label_out_of_range},
    {"index-out-of-range", rules::index_out_of_range},
    {"singular-matrix", rules::singular_matrix},
    {"degenerate-spectrum", rules::degenerate_spectrum},
    {"infeasible-alignment", rules::infeasible_alignment},
    {"unsafe-where", rules::unsafe_where},
    {"masked-multiply", rules::masked_multiply},
    {"nonfinite-input", rules::nonfinite_input},
    {"nonfinite-state", rules::nonfinite_state},
    {"kernel-mismatch", rules::kernel_mismatch},
    {"divergence", rules::divergence},
    {"prod-gradient-at-zero", rules::prod_gradient_at_zero},
    {"custom-gradient", rules::custom_gradient},
    {"fully-masked-softmax", rules::fully_masked_softmax},
    {"infinite-mask-arithmetic", rules::infinite_mask_arithmetic},
    {"empty-reduction", rules::empty_reduction},
    {"low-precision-overflow", rules::low_precision_overflow},
    {"low-precision-underflow", rules::low_precision_underflow},
    {"singular-gradient", rules::singular_gradient},
    {"exp-overflow", rules::exp_overflow},
    {"log-of-nonpositive", rules::log_of_nonpositive},
    {"divide-by-zero", rules::divide_by_zero},
    {"domain-error", rules::domain_error},
    {"overflow", rules::overflow},
    {"unknown", rules::unknown},
});

}  // namespace

std::span<const Cause> all_causes() {
  return kCauses;
}

std::string_view page_of(std::string_view id) {
  const auto* page = std::ranges::find(kPages, id, &Page::id);
  return page == kPages.end() ? "" : page->text;
}

std::pair<std::string, Explanation> name_cause(Scene& scene) {
  for (const Cause& cause : kCauses) {
    try {
      if (std::optional<Explanation> explanation = cause.recognise(scene)) {
        return {std::string(cause.id), std::move(*explanation)};
      }
    } catch (const Unavailable&) {
      // This rule might have fitted, so a later one would be a guess.
      break;
    }
  }
  return {"unknown",
          {.headline = "NaN or Inf was born here",
           .advice = "Naming the cause needs values that only a full replay gives"}};
}

}  // namespace nanhunt
