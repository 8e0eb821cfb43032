#include <algorithm>

#include "causes/origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

constexpr double kGrowth = 1e8;
constexpr double kGrowthInHalf = 1e3;  // There is no room for more.
constexpr int kLeastLayers = 4;

// A gradient op, and the log of the largest magnitude that it gives.
struct Level {
  int op = kNone;
  double log_size = 0;
};

// The way that the largest gradient took to the birth, in the order in which it ran.
std::vector<Level> levels_before(RuleContext& context) {
  const Trace& trace = context.trace;
  const GradientFlow flow(trace);
  std::vector<Level> levels;
  for (int op = context.op; op != kNone && trace.body(op) != nullptr;) {
    const std::vector<bool> flows = flow.slots(op, *trace.body(op));
    Level largest{kNone, -HUGE_VAL};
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
      levels.push_back(largest);
    }
  }
  std::ranges::reverse(levels);
  levels.erase(levels.begin(), std::ranges::min_element(levels, {}, &Level::log_size));
  return levels;
}

// The runs of one call in the source, and by how much they enlarge the gradient in all.
struct Amplifier {
  std::vector<int> ops;
  double log_growth = 0;
};

Amplifier strongest_amplifier(const Trace& trace, const std::vector<Level>& levels) {
  std::map<std::tuple<std::string, int64_t>, Amplifier> by_line;
  for (size_t i = 1; i < levels.size(); ++i) {
    if (const Frame* frame = trace.location(levels[i].op)) {
      Amplifier& line = by_line[{frame->file, frame->line}];
      line.ops.push_back(levels[i].op);
      line.log_growth += levels[i].log_size - levels[i - 1].log_size;
    }
  }
  const auto strongest = std::ranges::max_element(
      by_line, {}, [](const auto& entry) { return entry.second.log_growth; });
  return strongest == by_line.end() ? Amplifier{} : strongest->second;
}

Root root_at(const Trace& trace, const Amplifier& amplifier, double first_size) {
  Root root{origin_at(trace, OriginKind::Op, amplifier.ops.back()),
            "Keep the slope of this line near 1: normalise its input, raise its epsilon, or start "
            "from smaller weights"};
  root.origin.label = cat("its gradient, run again and again, grows ",
                          number(std::exp(amplifier.log_growth)), " times");
  root.make_ordinary = [ops = amplifier.ops, first_size](Editor& editor) {
    return std::ranges::all_of(ops, [&](int op) {
      return editor.scrub(op, {first_size, kBad, first_size});
    });
  };
  return root;
}

}  // namespace

std::optional<Explanation> exploding_gradient(RuleContext& context) {
  if (!context.in_gradient() || !context.overflowed()) {
    return std::nullopt;
  }
  const std::vector<Level> levels = levels_before(context);
  if (levels.empty()) {
    return std::nullopt;
  }
  // One steep op is that op's fault, so no one rise may make half of the growth.
  const double total = levels.back().log_size - levels.front().log_size;
  std::vector<double> growth = {std::exp(levels.front().log_size)};
  double steepest = 0;
  for (size_t i = 1; i < levels.size(); ++i) {
    steepest = std::max(steepest, levels[i].log_size - levels[i - 1].log_size);
    if (std::exp(levels[i].log_size) > 2 * growth.back()) {
      growth.push_back(std::exp(levels[i].log_size));
    }
  }
  if (total < std::log(context.dtype() == DType::Float16 ? kGrowthInHalf : kGrowth) ||
      steepest > total / 2 || std::ssize(growth) <= kLeastLayers) {
    return std::nullopt;
  }
  Explanation explanation{
      .headline = "the gradient grew from layer to layer until it overflowed",
      .label = "is only where it overflowed: " + context.what_happened(),
      .advice =
          "Keep each layer's slope near 1, by normalisation, smaller weights or fewer "
          "unrolled steps. Clipping comes too late for a gradient that is already Inf",
      .notes = {cat("in this backward pass the largest gradient went from ", number(growth.front()),
                    " to ", number(std::exp(levels.back().log_size)), " over ",
                    counted(std::ssize(levels), "op"))},
      .details = {{"gradient_growth", std::exp(total)}}};
  const Amplifier amplifier = strongest_amplifier(context.trace, levels);
  if (amplifier.log_growth > total / 2 && amplifier.ops.size() >= kLeastLayers &&
      !on_same_line(context.trace, amplifier.ops.back(), context.op)) {
    explanation.root = root_at(context.trace, amplifier, growth.front());
  }
  return explanation;
}

}  // namespace nanhunt::rules
