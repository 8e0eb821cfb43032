#include "diff/outputs.h"

namespace nanhunt {
namespace {

// A program that scales its loss by hand gives the scaled one to the backward pass.
bool is_scaled(const StepPair& step, const OutputPair& loss) {
  Both<double> sizes{};
  for (const size_t side : kSides) {
    const Trace& trace = step.trace(side);
    if (const int value = loss.ends[side].value; !trace.is_leaf(value)) {
      sizes[side] = trace.result_of(value).recorded.value_or(Counts{}).max_abs;
    }
  }
  return std::ranges::min(sizes) > 0 &&
         std::ranges::max(sizes) >= kLeastLossScale * std::ranges::min(sizes);
}

// The outputs that must agree. If the updates are compared, the gradients may differ, as they do
// under a loss scale.
std::vector<bool> deciding_outputs(const StepPair& step) {
  const std::vector<OutputPair>& outputs = step.pairing.outputs;
  const bool has_update = step.pairing.has_update;
  const bool has_gradients =
      std::ranges::count(outputs, OutputRole::Gradient, &OutputPair::role) > 0;
  std::vector<bool> decides;
  for (const OutputPair& output : outputs) {
    if (output.role == OutputRole::Loss) {
      decides.push_back(!(step.splits_batch() && (has_update || has_gradients)) &&
                        !(has_update && is_scaled(step, output)));
    } else if (output.role == OutputRole::Gradient) {
      decides.push_back(!has_update);
    } else {
      decides.push_back(output.role == OutputRole::State || !(has_update || has_gradients));
    }
  }
  return decides;
}

OutputComparison compare_once(const StepPair& step, Numbering start,
                              const std::vector<bool>& decides, std::optional<size_t> only) {
  const std::vector<OutputPair>& outputs = step.pairing.outputs;
  OutputComparison result{std::move(start)};
  Numbering& numbering = result.numbering;
  numbering.run([&](size_t output) {
    if (only) {
      return output == *only && numbering.agreement(output) != Agreement::Unknown;
    }
    // Running statistics come before the loss, which says more.
    const int op = step.trace(kA).producer(outputs[output].ends[kA].value);
    const bool is_update = op != kNone && step.trace(kA).site(op).phase == Phase::Optimizer;
    return decides[output] && (is_update || outputs[output].role == OutputRole::Loss) &&
           numbering.agreement(output) == Agreement::Differs;
  });

  for (size_t output = 0; output < outputs.size(); ++output) {
    const Agreement agreement = numbering.agreement(output);
    const bool counts = only ? output == *only : decides[output];
    if (agreement == Agreement::Differs &&
        (counts || outputs[output].role == OutputRole::Gradient)) {
      result.differing.push_back(output);
    }
    if (counts && agreement != Agreement::Agrees && result.agreement != Agreement::Differs) {
      result.agreement = agreement;
    }
    if (result.agreement == Agreement::Differs && outputs[output].role == OutputRole::Loss) {
      break;
    }
  }
  numbering.drop_tensors(true);
  return result;
}

}  // namespace

OutputComparison compare_outputs(const StepPair& step, Equality equality,
                                 const Substitution& substitution, std::optional<size_t> only,
                                 const Numbering* earlier) {
  const std::vector<bool> decides = deciding_outputs(step);
  OutputComparison quick = compare_once(
      step, Numbering(step, std::min(equality, Equality::SameOpsButCasts), substitution), decides,
      only);
  const bool has_raised = step.trace(kA).raised.has_value() != step.trace(kB).raised.has_value();
  if ((quick.agreement == Agreement::Agrees && !has_raised) || equality < Equality::SameInFloat64) {
    return quick;
  }
  std::optional<Numbering> resumed =
      earlier == nullptr ? std::nullopt : earlier->resumed_with(substitution);
  return compare_once(step, resumed ? std::move(*resumed) : Numbering(step, equality, substitution),
                      decides, only);
}

}  // namespace nanhunt
