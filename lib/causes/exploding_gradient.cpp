#include <algorithm>

#include "causes/origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

constexpr double kGrowth = 1e8;
constexpr double kGrowthInHalf = 1e3;  // float16 overflows before it grows more.
constexpr int kLeastLayers = 4;

// A gradient op, and the log of the largest magnitude that it gives.
struct GradientSize {
  int op = kNone;
  double log_size = 0;
};

// The chain of largest incoming gradients that ends at the birth, in the order in which it ran,
// from its smallest member on.
std::vector<GradientSize> sizes_before(RuleContext& context) {
  const Trace& trace = context.trace;
  const GradientFlow flow(trace);
  std::vector<GradientSize> sizes;
  for (int op = context.op; op != kNone && trace.body(op) != nullptr;) {
    const std::vector<bool> flows = flow.slots(op, *trace.body(op));
    GradientSize largest{kNone, -HUGE_VAL};
    for (int operand = 0; operand < trace.ops[op].operand_count; ++operand) {
      const int value = trace.operands(op)[operand].value;
      const std::optional<Counts> counts =
          flows[operand] ? context.replay.known_counts(value) : std::nullopt;
      if (counts && counts->max_abs > 0 && std::log(counts->max_abs) > largest.log_size) {
        largest = {trace.producer(value), std::log(counts->max_abs)};
      }
    }
    op = largest.op;
    if (op != kNone) {
      sizes.push_back(largest);
    }
  }
  std::ranges::reverse(sizes);
  sizes.erase(sizes.begin(), std::ranges::min_element(sizes, {}, &GradientSize::log_size));
  return sizes;
}

// The runs of one source line, and the log of the factor by which they enlarge the gradient in all.
struct AmplifyingLine {
  std::vector<int> ops;
  double log_growth = 0;
};

AmplifyingLine strongest_amplifier(const Trace& trace, const std::vector<GradientSize>& sizes) {
  std::map<std::tuple<std::string, int64_t>, AmplifyingLine> by_line;
  for (size_t i = 1; i < sizes.size(); ++i) {
    if (const Frame* frame = trace.location(sizes[i].op)) {
      AmplifyingLine& line = by_line[{frame->file, frame->line}];
      line.ops.push_back(sizes[i].op);
      line.log_growth += sizes[i].log_size - sizes[i - 1].log_size;
    }
  }
  const auto strongest = std::ranges::max_element(
      by_line, {}, [](const auto& entry) { return entry.second.log_growth; });
  return strongest == by_line.end() ? AmplifyingLine{} : strongest->second;
}

OriginExplanation origin_at_line(const Trace& trace, const AmplifyingLine& amplifier,
                                 double first_size) {
  OriginExplanation at_origin{origin_at(trace, OriginKind::Op, amplifier.ops.back()),
                              "Keep the slope of this line near 1: normalise its input, raise its "
                              "epsilon, or start from smaller weights"};
  at_origin.origin.label = cat("its gradient, run again and again, grows ",
                               number(std::exp(amplifier.log_growth)), " times");
  at_origin.make_ordinary = [ops = amplifier.ops, first_size](Editor& editor) {
    return std::ranges::all_of(ops, [&](int op) {
      return editor.scrub(op, {first_size, kBad, first_size});
    });
  };
  return at_origin;
}

}  // namespace

std::optional<Explanation> exploding_gradient(RuleContext& context) {
  if (!context.in_gradient() || !context.overflowed()) {
    return std::nullopt;
  }
  const std::vector<GradientSize> sizes = sizes_before(context);
  if (sizes.empty()) {
    return std::nullopt;
  }
  // A single steep op is another fault, so no one op may make over half of the growth in log terms.
  const double total = sizes.back().log_size - sizes.front().log_size;
  std::vector<double> growth = {std::exp(sizes.front().log_size)};
  double steepest = 0;
  for (size_t i = 1; i < sizes.size(); ++i) {
    steepest = std::max(steepest, sizes[i].log_size - sizes[i - 1].log_size);
    if (std::exp(sizes[i].log_size) > 2 * growth.back()) {
      growth.push_back(std::exp(sizes[i].log_size));
    }
  }
  if (total < std::log(context.dtype() == DType::Float16 ? kGrowthInHalf : kGrowth) ||
      steepest > total / 2 || std::ssize(growth) <= kLeastLayers) {
    return std::nullopt;
  }
  Explanation explanation{
      {.headline = "the gradient grew from layer to layer until it overflowed",
       .label = "is only where it overflowed: " + context.what_happened(),
       .advice = "Keep each layer's slope near 1, by normalisation, smaller weights or fewer "
                 "unrolled steps. Clipping comes too late for a gradient that is already Inf",
       .notes = {cat("in this backward pass the largest gradient went from ",
                     number(growth.front()), " to ", number(std::exp(sizes.back().log_size)),
                     " over ", counted(std::ssize(sizes), "op"))},
       .details = {{"gradient_growth", std::exp(total)}}},
      {}};
  const AmplifyingLine amplifier = strongest_amplifier(context.trace, sizes);
  if (amplifier.log_growth > total / 2 && amplifier.ops.size() >= kLeastLayers &&
      !on_same_line(context.trace, amplifier.ops.back(), context.op)) {
    explanation.at_origin = origin_at_line(context.trace, amplifier, growth.front());
  }
  return explanation;
}

}  // namespace nanhunt::rules
