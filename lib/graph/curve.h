// The measures of a training over its steps, from a run log or from a trace's history.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nanhunt {

// Step numbers are limited to this, so that their differences cannot overflow.
inline constexpr int64_t kLargestStep = int64_t{1} << 53;

struct CurvePoint {
  int64_t step = 0;
  double value = 0;
};

// In the order of the steps. One step has several points where gradients are accumulated.
using Curve = std::vector<CurvePoint>;

enum class Measure : uint8_t { Loss, GradientNorm, ParameterNorm, LearningRate, LossScale };
inline constexpr std::array<std::string_view, 5> kMeasureNames = {
    "loss", "gradient_norm", "parameter_norm", "learning_rate", "loss_scale"};

// In the order of Measure.
using Curves = std::array<Curve, kMeasureNames.size()>;

// By the names of the parameters.
struct ParameterCurves {
  std::map<std::string, Curve> weights;
  std::map<std::string, Curve> gradients;
};

// Also drops duplicates: points with the same step and value.
void sort_by_step(Curve& curve);
// Both ends are included.
Curve between(const Curve& curve, int64_t first, int64_t last);
Curve finite_part(Curve curve);

struct Extremes {
  CurvePoint lowest;
  CurvePoint highest;
};
// The lowest and the highest finite point; the earliest, if there is a tie. Empty if none is
// finite.
std::optional<Extremes> extremes_of(const Curve& curve);

}  // namespace nanhunt
