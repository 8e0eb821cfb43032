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

constexpr auto kCauses = std::to_array<Cause>({
#define CAUSE(Id, name, rule, culprit) {CauseId::Id, name, rules::rule, Culprit::culprit},
#define SPIKE_CAUSE(Id, name, rule, culprit) \
  {CauseId::Id, name, nullptr, Culprit::culprit, rules::rule},
#include "causes/causes.inc"
    {CauseId::Unknown, "unknown", rules::unknown, Culprit::Unexplained, rules::unknown_spike},
});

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
  Explanation explanation{{.headline = "NaN or Inf was born here",
                           .advice = "Naming the cause needs tensors that the trace omits: record "
                                     "the step again with a larger max_trace_bytes",
                           .limits = {doubt + " without tensors that the trace omits"}},
                          {}};
  try {
    explanation.label = context.what_happened();
  } catch (const Unavailable&) {
    explanation.label.clear();
  }
  return {&info(CauseId::Unknown), std::move(explanation)};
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
      return {&info(CauseId::Unknown),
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
  return {&info(CauseId::Unknown),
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
