#include "audit/ranges.h"

#include <algorithm>

#include "blame/structure.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr double kTiny = 1e-12;
constexpr double kAlmostOne = 1 - 1e-6;
constexpr int64_t kMostScanned = 1'000'000;

Range either(Range a, Range b) {
  return {std::min(a.low, b.low), std::max(a.high, b.high)};
}

Range range_within(const ResultBounds& bounds) {
  if (!bounds.is_open) {
    return {bounds.low, bounds.high};
  }
  const auto inside = [](double limit, double inward) {
    return limit == 0 ? inward * kTiny : limit * (limit * inward < 0 ? kAlmostOne : 1);
  };
  return {inside(bounds.low, 1), inside(bounds.high, -1)};
}

Range positive(Range range) {
  return {std::max(range.low, kTiny), std::max(range.high, kTiny)};
}

Range magnitude(Range a) {
  return {std::max({a.low, -a.high, 0.0}), std::max(-a.low, a.high)};
}

Range product(Range a, Range b) {
  const auto times = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [low, high] = std::minmax(
      {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  return a.low > 0 && b.low > 0 ? positive({low, high}) : Range{low, high};
}

Range reciprocal(Range a) {
  if (a.low >= 0) {
    return positive({1 / a.high, 1 / std::fabs(a.low)});
  }
  return a.high < 0 ? Range{1 / a.high, 1 / a.low} : Range{};
}

Range power(Range base, Range exponent) {
  const bool is_even = exponent.low == exponent.high && std::fmod(exponent.low, 2) == 0;
  if (!is_even && base.low < 0) {
    return {};
  }
  base = magnitude(base);
  const auto [low, high] =
      std::minmax({std::pow(base.low, exponent.low), std::pow(base.low, exponent.high),
                   std::pow(base.high, exponent.low), std::pow(base.high, exponent.high)});
  return base.low > 0 ? positive({low, high}) : Range{low, high};
}

// For a rising function that is defined from `least` on.
Range rising(Range a, double (*function)(double), double least = -HUGE_VAL) {
  return {function(std::max(a.low, least)), function(std::max(a.high, least))};
}

class BodyRanges {
  using enum Primitive;

 public:
  BodyRanges(const Trace& trace, int op, const std::vector<Range>& values)
      : trace_(trace), op_(op), body_(*trace.body(op)) {
    for (const nanhunt::View& operand : trace.operands(op)) {
      slots_.push_back(values[operand.value]);
    }
    for (int slot = body_.input_count(); slot < body_.slot_count(); ++slot) {
      const DType dtype = body_.type(slot).dtype;
      Range range = dtype == DType::Bool ? Range{0, 1} : of_node(slot);
      if (std::isnan(range.low) || std::isnan(range.high) || is_complex(dtype)) {
        range = {};
      } else if (is_narrow_float(dtype) && range.low > 0) {
        range.low = std::fmin(round_to(dtype, range.low), range.high);
      }
      slots_.push_back(range);
    }
  }

  Range of_slot(int slot) const { return slots_[slot]; }
  Range of_output(size_t index) const { return slots_[body_.outputs()[index]]; }

 private:
  bool is_square(const Node& node) const {
    const int left = operand_behind(body_, node.args[0]);
    const int right = operand_behind(body_, node.args[1]);
    if (left == kNone || right == kNone) {
      return node.args[0] == node.args[1];
    }
    const nanhunt::View& a = trace_.operands(op_)[left];
    const nanhunt::View& b = trace_.operands(op_)[right];
    return a.value == b.value && trace_.layout(a) == trace_.layout(b);
  }

  Range of_reduction(int slot, Range a) const {
    const Node& node = body_.node(slot);
    if (node.combine == Combine::Max || node.combine == Combine::Min) {
      return a;
    }
    if (node.combine != Combine::Sum) {
      return a.low >= 0 && node.combine == Combine::Prod ? Range{0} : Range{};
    }
    double terms = 1;
    for (const int64_t axis : node.axes) {
      terms *= static_cast<double>(body_.type(node.args[0]).shape[axis]);
    }
    return product(a, {node.primitive == Scan ? 1 : terms, terms});
  }

  Range of_node(int slot) const {
    const Node& node = body_.node(slot);
    const auto arg = [&](size_t index) { return slots_[node.args[index]]; };
    switch (node.primitive) {
      case Constant:
        return {node.value.real(), node.value.real()};
      case View:
      case Convert:
      case Gather:
        return arg(0);
      case Concat:
      case Pad: {
        Range all = arg(0);
        for (const int other : node.args) {
          all = either(all, slots_[other]);
        }
        return all;
      }
      case Select:
        // Inside a function such as softplus, each side is taken only where it fits the other.
        return is_selection(trace_, op_)
                   ? either(arg(1), arg(2))
                   : Range{std::max(arg(1).low, arg(2).low), std::max(arg(1).high, arg(2).high)};
      case Neg:
        return {-arg(0).high, -arg(0).low};
      case Abs:
        return magnitude(arg(0));
      case Add:
        return {arg(0).low + arg(1).low, arg(0).high + arg(1).high};
      case Sub:
        return {arg(0).low - arg(1).high, arg(0).high - arg(1).low};
      case Mul:
        return is_square(node) ? power(arg(0), {2, 2}) : product(arg(0), arg(1));
      case Div:
        return product(arg(0), reciprocal(arg(1)));
      case Pow:
        return power(arg(0), arg(1));
      case Max:
        return {std::max(arg(0).low, arg(1).low), std::max(arg(0).high, arg(1).high)};
      case Min:
        return {std::min(arg(0).low, arg(1).low), std::min(arg(0).high, arg(1).high)};
      case Exp:
        return positive(rising(arg(0), std::exp));
      case Expm1:
        return rising(arg(0), std::expm1);
      case Log:
        return rising(arg(0), std::log, 0);
      case Log1p:
        return rising(arg(0), std::log1p, -1);
      case Sqrt:
        return rising(arg(0), std::sqrt, 0);
      case Rsqrt:
        return reciprocal(rising(arg(0), std::sqrt, 0));
      case Reduce:
      case Scan:
        return of_reduction(slot, arg(0));
      case Dot:
        return arg(0).low >= 0 && arg(1).low >= 0 ? product(product(arg(0), arg(1)), {1}) : Range{};
      default:
        return range_within(info(node.primitive).maths.bounds);
    }
  }

  const Trace& trace_;
  int op_;
  const Body& body_;
  std::vector<Range> slots_;
};

Range range_of_leaf(Replay& replay, int leaf) {
  const Trace& trace = replay.trace();
  const Input* input = input_of(trace, leaf);
  const ValueInfo& value = trace.values[leaf];
  const bool is_fixed = input == nullptr || input->role == InputRole::Constant ||
                        input->role == InputRole::Buffer || input->role == InputRole::Random;
  if (value.dtype == DType::Bool) {
    return {0, 1};
  }
  if (value.size == 0 || value.size > kMostScanned || (!is_fixed && is_state(input->role))) {
    return {};
  }
  const Tensor tensor = replay.buffer(leaf);
  const auto [low, high] = std::ranges::minmax(tensor.values());
  if (is_fixed) {
    return {low, high};
  }
  if (is_integer(value.dtype)) {
    return low >= 0 ? Range{0} : Range{};
  }
  return holds_only_zero_and_one(tensor) ? Range{0, 1} : Range{};
}

}  // namespace

Range range_in_op(const Trace& trace, const Place& place, const std::vector<Range>& values) {
  return BodyRanges(trace, place.op, values).of_slot(place.slot);
}

std::vector<Range> ranges_of(Replay& replay) {
  const Trace& trace = replay.trace();
  std::vector<Range> ranges(trace.values.size());
  for (int leaf = 0; trace.is_leaf(leaf); ++leaf) {
    ranges[leaf] = range_of_leaf(replay, leaf);
  }
  for (int op = 0; op < trace.op_count(); ++op) {
    if (trace.body(op) == nullptr) {
      continue;
    }
    const BodyRanges inside(trace, op, ranges);
    for (size_t i = 0; i < trace.results(op).size(); ++i) {
      const Result& result = trace.results(op)[i];
      ranges[result.view.value] = result.base == kNone
                                      ? inside.of_output(i)
                                      : either(inside.of_output(i), ranges[result.base]);
    }
  }
  return ranges;
}

}  // namespace nanhunt
