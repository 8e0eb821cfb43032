#include "causes/slope.h"

#include <algorithm>
#include <iomanip>
#include <numeric>

namespace nanhunt {
namespace {

constexpr int64_t kMostElements = 6;
constexpr double kStep = 1e-5;
// A slope that grows this much when the step shrinks 100 times has no limit.
constexpr double kSingularGrowth = 3;

// Replays the ops from `first_op` to the loss in float64, with one element of `input` moved.
class FiniteDifference {
 public:
  FiniteDifference(RuleContext& context, const View& input, int first_op, const View& loss)
      : context_(context), input_(input), first_op_(first_op), loss_(loss) {}

  double loss_with(int64_t element, double amount) const {
    const Trace& trace = context_.trace;
    const Tensor amounts = Tensor::zeros(DType::Float64, {trace.values[input_.value].size});
    amounts.with_layout(trace.layout(input_)).set(element, amount);
    std::vector<int> later(std::max(trace.producer(loss_.value) + 1 - first_op_, 0));
    std::iota(later.begin(), later.end(), first_op_);

    WhatIf what_if = context_.replay.edits();
    Editor editor(trace, what_if);
    if (!editor.widen(later, DType::Float64) ||
        !editor.add_to_value(input_.value, first_op_, amounts)) {
      throw Unavailable("the function is opaque");
    }
    Replay moved(context_.replay.root(), std::move(what_if));
    if (std::ranges::any_of(
            later, [&](int op) { return trace.site(op).is_stored() && moved.reads_changed(op); })) {
      throw Unavailable("an opaque op lies before the loss");
    }
    const std::vector<double> terms = moved.read(loss_).values();
    return std::accumulate(terms.begin(), terms.end(), 0.0);
  }

  // Central, or from one side at the edge of a domain.
  double slope(int64_t element, double step) const {
    const double above = loss_with(element, step);
    const double below = loss_with(element, -step);
    if (std::isfinite(above) && std::isfinite(below)) {
      return (above - below) / (2 * step);
    }
    const double middle = loss_with(element, 0);
    return (std::isfinite(above) ? above - middle : middle - below) / step;
  }

 private:
  RuleContext& context_;
  View input_;
  int first_op_;
  View loss_;
};

// Rounds to the digits that finite differences can give.
double tidy(double slope) {
  return std::fabs(slope) < 1e-9 ? 0 : std::stod(cat(std::setprecision(6), slope));
}

}  // namespace

std::optional<Slope> true_slope(RuleContext& context) {
  const Trace& trace = context.trace;
  const int forward = trace.ops[context.op].forward;
  const auto loss = std::ranges::find(trace.outputs, OutputRole::Loss, &Output::role);
  if (forward == kNone || loss == trace.outputs.end()) {
    return std::nullopt;
  }
  const auto operands = trace.operands(forward);
  auto input = std::ranges::find_if(operands, [&](const View& view) {
    return is_float(trace.type(view).dtype) &&
           trace.layout(view).size() == whole_size(context.replay, context.event);
  });
  const bool aligned = input != operands.end();
  if (!aligned) {
    input = std::ranges::find_if(
        operands, [&](const View& view) { return is_float(trace.type(view).dtype); });
  }
  if (input == operands.end()) {
    return std::nullopt;
  }

  const Tensor point = context.replay.read(*input);
  Slope slope{.at = {}, .values = {}, .whole = point.size() <= kMostElements};
  if (!slope.whole && !aligned) {
    return std::nullopt;
  }
  const Mask marks = aligned ? whole_marks(context.replay, context.event) : Mask{};
  // A partial trace does not reach the loss, so the function's own value stands in for it.
  const std::vector<int> function =
      trace.is_partial() ? differentiated_ops(trace, context.op) : std::vector<int>{};
  const FiniteDifference difference(
      context, *input, forward,
      function.empty() ? loss->view : trace.results(function.back()).front().view);
  try {
    for (int64_t i = 0; i < point.size() && (slope.whole || slope.at.size() < 2); ++i) {
      if (!slope.whole && marks[i] == 0) {
        continue;
      }
      const double step = kStep * std::max(std::fabs(point.at(i)), 1.0);
      const double coarse = difference.slope(i, step);
      const double fine = difference.slope(i, step / 100);
      slope.finite = slope.finite && std::isfinite(fine) &&
                     std::fabs(fine) <= kSingularGrowth * std::fabs(coarse) + 1e-4;
      slope.at.push_back(point.at(i));
      slope.values.push_back(std::isfinite(coarse) ? tidy(coarse) : coarse);
    }
  } catch (const Omitted&) {
    throw;
  } catch (const Unavailable&) {
    return std::nullopt;
  }
  return slope;
}

void state_slope(const Slope& slope, Explanation& explanation) {
  const auto as_list = [](const std::vector<double>& values) {
    std::string text;
    for (const double value : values) {
      text += (text.empty() ? "" : ", ") + number(value);
    }
    return "[" + text + "]";
  };
  explanation.notes.push_back(cat("the true gradient at ", slope.whole ? "" : "the elements ",
                                  as_list(slope.at), " is ", as_list(slope.values),
                                  ", by finite differences in float64"));
  explanation.details["point"] = slope.at;
  explanation.details["true_gradient"] = slope.values;
}

}  // namespace nanhunt
