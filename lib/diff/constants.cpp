#include "diff/constants.h"

#include <charconv>
#include <set>

#include "replay/precision.h"

namespace nanhunt {
namespace {

bool is_float_constant(const Node& node) {
  return node.primitive == Primitive::Constant && is_float(node.dtype) &&
         std::isfinite(node.value.real());
}

// Whether the value may be some other value, rounded to the type. 3 and 0.25 are meant as they are.
bool looks_rounded(double value, DType dtype) {
  int exponent = 0;
  const double few_bits = std::ldexp(std::frexp(value, &exponent), is_narrow_float(dtype) ? 3 : 12);
  return dtype != DType::Float64 && round_to(dtype, value) == value &&
         few_bits != std::round(few_bits) && value != std::round(value);
}

// A short decimal that rounds to the same float32.
std::optional<double> literal_of(double value) {
  constexpr int kMostDigits = 5;
  std::array<char, 32> text{};
  const char* end =
      std::to_chars(text.begin(), text.end(), value, std::chars_format::scientific, kMostDigits - 1)
          .ptr;
  double literal = 0;
  std::from_chars(text.data(), end, literal);
  return round_to(DType::Float32, literal) == round_to(DType::Float32, value)
             ? std::optional(literal)
             : std::nullopt;
}

std::optional<double> nearest_in(const std::set<double>& values, double value, double tolerance) {
  std::optional<double> best;
  const auto above = values.lower_bound(value);
  for (const auto at : {above, above == values.begin() ? values.end() : std::prev(above)}) {
    if (at != values.end() && std::fabs(*at - value) <= tolerance) {
      best = *at;
      tolerance = std::fabs(*at - value);
    }
  }
  return best;
}

// The magnitudes of the floats that the program read, as with `.item()`.
std::vector<double> fetched_floats(const Trace& trace) {
  std::vector<double> found;
  for (int op = 0; op < trace.op_count(); ++op) {
    for (const View& operand : trace.operands(op)) {
      if (trace.site(op).kind == OpKind::Fetch && !trace.is_leaf(operand.value) &&
          trace.values[operand.value].size == 1) {
        const double size = trace.result_of(operand.value).recorded.value_or(Counts{}).max_abs;
        if (size > 0 && size != std::round(size)) {
          found.push_back(size);
        }
      }
    }
  }
  return found;
}

// A constant that Python computed from fetched values moves with their rounding. This gives the
// factors by which it may then be larger in A.
std::vector<double> fetched_ratios(const Both<std::vector<double>>& fetched) {
  constexpr size_t kMostApart = 16;
  if (fetched[kA].size() != fetched[kB].size() || fetched[kA] == fetched[kB]) {
    return {};
  }
  std::vector<double> ratios;
  Both<double> sums{};
  Both<double> norms{};
  for (size_t i = 0; i < fetched[kA].size(); ++i) {
    for (const size_t side : kSides) {
      sums[side] += fetched[side][i];
      norms[side] = std::hypot(norms[side], fetched[side][i]);
    }
    if (fetched[kA].size() <= kMostApart) {
      ratios.push_back(fetched[kA][i] / fetched[kB][i]);
    }
  }
  ratios.insert(ratios.end(), {sums[kA] / sums[kB], norms[kA] / norms[kB]});
  std::vector<double> powers;
  for (const double ratio : ratios) {
    for (const double power : {1.0, -1.0, 0.5, -0.5}) {
      powers.push_back(std::pow(ratio, power));
    }
  }
  return powers;
}

class Constants {
 public:
  explicit Constants(const Traces& traces)
      : fetched_{fetched_floats(*traces[kA]), fetched_floats(*traces[kB])},
        ratios_(fetched_ratios(fetched_)) {
    for (const size_t side : kSides) {
      for (const Body& body : traces[side]->bodies) {
        for (const Node& node : body.nodes()) {
          if (is_float_constant(node)) {
            own_[side].insert(std::fabs(node.value.real()));
          }
        }
      }
      for (const double magnitude : own_[side]) {
        const double meant = unrounded(magnitude);
        const bool is_rounded = meant == magnitude && looks_rounded(magnitude, DType::Float32);
        if (!looks_rounded(magnitude, DType::BFloat16) &&
            !looks_rounded(magnitude, DType::Float16)) {
          (is_rounded ? rounded_ : exact_)[side].insert(
              {meant, 1 / meant, std::sqrt(meant), meant * meant, std::fabs(1 - meant)});
        }
      }
    }
  }

  WideBody widen(size_t side, const Body& body) const {
    const Body wide = widened(body, DType::Float64);
    std::vector<TensorType> inputs;
    inputs.reserve(wide.input_count());
    for (int slot = 0; slot < wide.input_count(); ++slot) {
      inputs.push_back(wide.type(slot));
    }
    WideBody result{Body(inputs)};
    for (int slot = wide.input_count(); slot < wide.slot_count(); ++slot) {
      Node node = wide.node(slot);
      if (const Node& own = body.node(slot); is_float_constant(own)) {
        const double magnitude = meant_by(side, std::fabs(own.value.real()), own.dtype);
        result.has_rounded_constant |=
            looks_rounded(magnitude, DType::Float32) ||
            (fetched_[side].size() > fetched_[other(side)].size() &&
             !own_[other(side)].contains(magnitude) && !literal_of(magnitude));
        node.value = std::copysign(magnitude, own.value.real());
        node.integer.reset();
      }
      result.body.add(std::move(node));
    }
    for (const int slot : wide.outputs()) {
      result.body.add_output(slot);
    }
    return result;
  }

 private:
  // The other run may have the constant in a wider type, or its reciprocal, root or complement.
  double meant_by(size_t side, double magnitude, DType dtype) const {
    if (own_[other(side)].contains(magnitude)) {
      return unrounded(magnitude);
    }
    for (const DType stored : {dtype, DType::Float32}) {
      const double tolerance = magnitude * info(stored).epsilon * (is_narrow_float(stored) ? 1 : 2);
      if (!looks_rounded(magnitude, stored)) {
        continue;
      }
      if (!is_narrow_float(stored) && literal_of(magnitude)) {
        return unrounded(magnitude);
      }
      // If both constants are rounded, B takes A's.
      const bool gives_way = side == kB || is_narrow_float(stored);
      auto found = nearest_in(exact_[other(side)], magnitude, tolerance);
      found = found || !gives_way ? found : nearest_in(rounded_[other(side)], magnitude, tolerance);
      if (found) {
        return *found;
      }
    }
    return side == kB ? moved_by_fetches(magnitude) : magnitude;
  }

  double moved_by_fetches(double magnitude) const {
    constexpr double kShareOfMove = 0.01;
    for (const double ratio : ratios_) {
      const double tolerance = magnitude * std::fabs(ratio - 1) * kShareOfMove;
      const std::optional<double> found = nearest_in(own_[kA], magnitude * ratio, tolerance);
      if (found && !literal_of(*found)) {
        return *found;
      }
    }
    return magnitude;
  }

  Both<std::set<double>> own_;
  // What each run's constants may stand for in the other: from exact ones, and from rounded ones.
  Both<std::set<double>> exact_;
  Both<std::set<double>> rounded_;
  Both<std::vector<double>> fetched_;
  std::vector<double> ratios_;
};

}  // namespace

double unrounded(double value) {
  return looks_rounded(value, DType::Float32) ? literal_of(value).value_or(value) : value;
}

Both<std::vector<WideBody>> wide_bodies(const Traces& traces) {
  const Constants constants(traces);
  Both<std::vector<WideBody>> bodies;
  for (const size_t side : kSides) {
    for (const Body& body : traces[side]->bodies) {
      bodies[side].push_back(constants.widen(side, body));
    }
  }
  return bodies;
}

}  // namespace nanhunt
