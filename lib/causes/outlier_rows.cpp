#include <algorithm>

#include "blame/elements.h"
#include "causes/origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

// From here on, an adaptive optimizer's update is several times its usual size.
constexpr double kLargeExcess = 3;

// If no input stands out by size, one can be named only when the batch has a single input.
std::optional<OriginExplanation> origin_in_rows(const Trace& trace, const Outliers& outliers) {
  const std::vector<Batch::Part>& parts = outliers.batch.parts;
  const Input* input =
      outliers.input == nullptr && parts.size() == 1 ? parts.front().input : outliers.input;
  if (input == nullptr) {
    return std::nullopt;
  }
  OriginExplanation at_origin{
      origin_at(trace, OriginKind::Input, first_reader_of(trace, input->view.value)), ""};
  at_origin.origin.name = input->name;
  at_origin.origin.label = cat("these rows of `", input->name, "` are unlike the others");
  if (outliers.input != nullptr) {
    at_origin.origin.value = outliers.extreme;
    at_origin.origin.label =
        cat("`", input->name, "` reaches ", roughly(outliers.extreme), " there, and at most ",
            roughly(outliers.typical_size), " in size elsewhere");
  }
  at_origin.origin.confirmed = {outliers.without.value ? std::optional(true) : std::nullopt,
                                outliers.without.reason};
  return at_origin;
}

// Ordinary rows also stand out if they are the first to show damage in the weights.
bool state_is_at_fault(SpikeContext& context) {
  return context.is_of_loss() ? context.removes_rise(context.taken_back().loss)
                              : context.is_harmed_by_attention();
}

void note_reach_of_update(SpikeContext& context, Explanation& explanation) {
  const std::vector<Update>& updates = context.updates();
  const auto worst = std::ranges::max_element(updates, {}, &Update::excess);
  if (worst != updates.end() && worst->excess >= kLargeExcess) {
    explanation.notes.push_back(
        cat("the batch and the state together may spoil the next steps: the root mean of g²/v is ",
            roughly(worst->excess), " in `", worst->second->name, "`, where about 1 is usual"));
  }
}

}  // namespace

std::optional<SpikeExplanation> outlier_rows(SpikeContext& context) {
  const std::optional<Outliers>& outliers = context.outliers();
  if (!outliers || (outliers->input == nullptr && state_is_at_fault(context))) {
    return std::nullopt;
  }
  const std::string rows = numbered("row", outliers->rows);
  const bool is_one = outliers->rows.size() == 1;
  const std::string what = context.is_of_gradient() ? "the gradient" : "the loss";
  SpikeExplanation found{
      .explanation = {{.headline = "a few rows of the batch make most of the rise in " + what,
                       .label = cat(rows, " of ", outliers->batch.size,
                                    is_one ? " raises" : " raise", " the loss of the others too"),
                       .advice = "Look at these samples, and mend them or filter them out; if they "
                                 "are legitimate, use a robust loss or clip the gradients"},
                      {.at_origin = origin_in_rows(context.trace, *outliers)}},
      .op = context.loss_op(),
      .samples = outliers->batch.samples(outliers->rows),
      .confirmed = {std::nullopt, outliers->without.reason}};
  Explanation& explanation = found.explanation;
  if (const std::optional<double> share = outliers->share) {
    explanation.details["share"] = *share;
    explanation.label =
        *share > 0 && *share < 1.005
            ? cat(rows, " of ", outliers->batch.size, is_one ? " makes " : " make ",
                  std::lround(100 * *share), "% of ", what)
            : cat(rows, " of ", outliers->batch.size, is_one ? " makes" : " make", " the rise");
  }
  if (const std::optional<double> without = outliers->without.value) {
    found.confirmed = {true, ""};
    explanation.details["without_rows"] = *without;
    found.stopgap = Fix{cat("Replace ", rows, " with ordinary rows of the batch"), found.confirmed,
                        cat(measure_of(context.spike), " is then ", roughly(*without))};
  }
  if (!outliers->batch.remark.empty()) {
    explanation.notes.push_back(outliers->batch.remark);
  }
  note_reach_of_update(context, explanation);
  return found;
}

}  // namespace nanhunt::rules
