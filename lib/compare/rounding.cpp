#include "compare/rounding.h"

#include <algorithm>
#include <numeric>

#include "graph/chunks.h"

namespace nanhunt {
namespace {

// CUDA's worst functions are some 6 units in the last place off, and the CPU's vector maths 4.
constexpr double kLibraryEpsilons = 16;
// Longer sums are made in blocks.
constexpr int64_t kLongestChain = 65536;
// Each factor may be cut to 10 bits of fraction.
constexpr double kTf32Error = 0x1p-9;

constexpr double kOtherClass = 0;

// `allowed` takes a position and the larger magnitude there, or kOtherClass if the classes differ.
// If it gives Inf, anything goes.
template <typename Allowed>
std::optional<Gap> find_gap(const Tensor& first, const Tensor& second, Allowed&& allowed) {
  const DTypeInfo& type = info(first.dtype);
  std::optional<Gap> found;
  int64_t next = 0;
  // A difference in class, such as NaN against a number, replaces an earlier one in value.
  any_pair(first, second, [&](double left, double right) {
    const int64_t i = next++;
    const Gap gap{i, left, right};
    bool is_final = false;
    if (!is_inexact(first.dtype)) {
      const bool is_rounded = std::fabs(left) >= 0x1p53;
      is_final = left != right || (is_rounded && first.integer_at(i) != second.integer_at(i));
    } else if (gap.in_class()) {
      is_final = std::isfinite(allowed(i, kOtherClass));
    } else if (!found && std::isfinite(left) && left != right) {
      // Denormals have few digits, so they are judged as the smallest normal value is.
      const double size =
          std::max({std::fabs(left), std::fabs(right), type.smallest / type.epsilon});
      if (std::fabs(left - right) > allowed(i, size)) {
        found = gap;
      }
    }
    if (is_final) {
      found = gap;
    }
    return is_final;
  });
  return found;
}

// The lower quartile of a sample, which a mask's huge values do not move.
double typical_magnitude(const Tensor& tensor) {
  constexpr int64_t kSample = 101;
  std::vector<double> sizes = {0};
  for (int64_t i = 0; i < tensor.size(); i += tensor.size() / kSample + 1) {
    if (std::isfinite(tensor.at(i))) {
      sizes.push_back(std::fabs(tensor.at(i)));
    }
  }
  std::ranges::sort(sizes);
  return sizes[sizes.size() / 4];
}

Tensor evaluate_alone(Backend& cpu, Node node, std::span<const Tensor> args) {
  std::vector<TensorType> types;
  for (const Tensor& arg : args) {
    types.push_back(arg.type());
  }
  Body body(std::move(types));
  node.args.resize(args.size());
  std::iota(node.args.begin(), node.args.end(), 0);
  return cpu.evaluate(body, body.add(std::move(node)), args);
}

std::vector<Tensor> each_float_through(Backend& cpu, const Node& node,
                                       std::span<const Tensor> args) {
  std::vector<Tensor> results;
  for (const Tensor& arg : args) {
    results.push_back(is_float(arg.dtype) ? evaluate_alone(cpu, node, {&arg, 1}) : arg);
  }
  return results;
}

bool combines(const Node& node, Combine combine) {
  using enum Primitive;
  const bool has_combine =
      node.primitive == Reduce || node.primitive == Scan || node.primitive == Scatter;
  return has_combine && node.combine == combine;
}

int64_t terms_of(const Node& node, std::span<const Tensor> args, const Tensor& result) {
  if (node.primitive == Primitive::Dot) {
    return args[0].shape().back();
  }
  if (node.primitive == Primitive::Reduce) {
    return args[0].size() / std::max<int64_t>(result.size(), 1);
  }
  return std::ranges::max(args, {}, &Tensor::size).size();
}

// The error of a sum is bounded by that of adding up its terms' magnitudes.
std::optional<Gap> gap_between_sums(Backend& cpu, const Node& node, std::span<const Tensor> args,
                                    const Tensor& first, const Tensor& second) {
  const std::vector<Tensor> sizes = each_float_through(cpu, {.primitive = Primitive::Abs}, args);
  const std::vector<double> bounds = evaluate_in_float64(cpu, node, sizes).values();
  const DTypeInfo& sums = info(is_narrow_float(first.dtype) ? DType::Float32 : first.dtype);
  const auto terms = static_cast<double>(std::min(terms_of(node, args, first), kLongestChain));
  const double error = terms * sums.epsilon + (node.tf32 ? kTf32Error : 0);
  // A device may flush the denormals inside a product.
  const double lost = terms * sums.smallest / sums.epsilon;
  return find_gap(first, second, [&](int64_t i, double size) {
    const bool may_overflow = !(bounds[i] < info(first.dtype).largest / 2);
    return may_overflow ? HUGE_VAL : error * bounds[i] + relative_error(first.dtype) * size + lost;
  });
}

}  // namespace

// A narrow float is rounded once, from a result that is far more precise.
double relative_error(DType dtype) {
  return info(dtype).epsilon * (is_narrow_float(dtype) ? 2 : kLibraryEpsilons);
}

Tensor as_real(const Tensor& tensor) {
  if (!is_complex(tensor.dtype)) {
    return tensor;
  }
  Layout parts = tensor.layout;
  for (int64_t& stride : parts.strides) {
    stride *= 2;
  }
  parts.offset *= 2;
  parts.shape.push_back(2);
  parts.strides.push_back(1);
  return {tensor.dtype == DType::Complex64 ? DType::Float32 : DType::Float64, parts, tensor.memory};
}

double Distance::relative() const {
  if (widest && widest->in_class()) {
    return HUGE_VAL;
  }
  return gap == 0 ? 0 : gap / std::max(first, second);
}

Distance distance(const Tensor& first, const Tensor& second) {
  Distance found;
  double widest = 0;
  int64_t next = 0;
  for_each_pair(as_real(first), as_real(second), [&](double left, double right) {
    const Gap gap{next++ / (is_complex(first.dtype) ? 2 : 1), left, right};
    double width = std::fabs(left - right);
    if (std::isfinite(width)) {
      found.gap += width * width;
      found.first += left * left;
      found.second += right * right;
    } else {
      width = gap.in_class() ? HUGE_VAL : 0;
    }
    if (width > widest) {
      widest = width;
      found.widest = gap;
    }
  });
  return {std::sqrt(found.gap), std::sqrt(found.first), std::sqrt(found.second), found.widest};
}

std::optional<Gap> gap_beyond_cast(const Tensor& first, const Tensor& second) {
  const Tensor left = as_real(first);
  const Tensor right = as_real(second);
  const DType narrower =
      info(left.dtype).epsilon >= info(right.dtype).epsilon ? left.dtype : right.dtype;
  // One unit in the last place of a narrow type is already much.
  const double error = !is_narrow_float(narrower)  ? 2 * relative_error(narrower)
                       : left.dtype != right.dtype ? info(narrower).epsilon
                                                   : 0;
  const double floor = is_narrow_float(narrower) ? info(narrower).smallest / info(narrower).epsilon
                                                 : typical_magnitude(left);
  std::optional<Gap> gap = find_gap(
      left, right, [&](int64_t /*i*/, double size) { return error * std::max(size, floor); });
  if (gap && is_complex(first.dtype)) {
    gap->position /= 2;
  }
  return gap;
}

Tensor evaluate_in_float64(Backend& cpu, const Node& node, std::span<const Tensor> args) {
  const Node widen{.primitive = Primitive::Convert, .dtype = DType::Float64};
  if (node.primitive == Primitive::Bitcast) {
    return evaluate_alone(cpu, node, args);
  }
  return evaluate_alone(cpu, node, each_float_through(cpu, widen, args));
}

std::optional<Gap> visible_gap(const Body& body, const Tensor& first, const Tensor& second) {
  const bool tf32 = std::ranges::any_of(body.nodes(), &Node::tf32);
  const double error = 2 * relative_error(first.dtype) + (tf32 ? kTf32Error : 0);
  const double floor = typical_magnitude(first);
  return find_gap(first, second,
                  [&](int64_t /*i*/, double size) { return error * std::max(size, floor); });
}

std::optional<Gap> gap_beyond_rounding(Backend& cpu, const Node& node, std::span<const Tensor> args,
                                       const Tensor& first, const Tensor& second) {
  using enum Primitive;
  const Family family = info(node.primitive).family;
  const bool is_conv = family == Family::Product && node.primitive != Dot;
  const auto is_bad = [&](const Tensor& arg) { return cpu.scan(arg).bad() > 0; };
  // Nothing bounds these. In a convolution, padding times Inf may or may not count.
  if (family == Family::Matrix || family == Family::Sequence || is_complex(first.dtype) ||
      (is_float(first.dtype) && combines(node, Combine::Prod)) ||
      (is_conv && std::ranges::any_of(args, is_bad))) {
    return std::nullopt;
  }
  if (is_float(first.dtype) &&
      (family == Family::Product || node.primitive == Fold || combines(node, Combine::Sum))) {
    return gap_between_sums(cpu, node, args, first, second);
  }
  // Near their zeros these lose digits by cancellation, so their error is absolute there.
  const bool has_floor =
      node.primitive == Lgamma || node.primitive == Digamma || combines(node, Combine::LogSumExp);
  const double error = relative_error(first.dtype);
  const double near_overflow = info(first.dtype).largest * (1 - error);
  return find_gap(first, second, [&](int64_t i, double size) {
    if (size == kOtherClass) {
      const double smaller = std::fmin(std::fabs(first.at(i)), std::fabs(second.at(i)));
      return std::isfinite(smaller) && smaller >= near_overflow ? HUGE_VAL : 0.0;
    }
    return error * std::max(size, has_floor ? 1.0 : 0.0);
  });
}

}  // namespace nanhunt
