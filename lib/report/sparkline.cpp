#include "report/sparkline.h"

#include <algorithm>
#include <cmath>

namespace nanhunt {
namespace {

const char* bar_for(double value, const Extremes& range) {
  constexpr std::array kBars = {"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  if (!std::isfinite(value)) {
    return "!";
  }
  const auto scaled = [&](double each) { return needs_log_scale(range) ? std::log(each) : each; };
  const double low = scaled(range.lowest.value);
  const double height = (scaled(value) - low) / (scaled(range.highest.value) - low);
  return kBars[height > 0 ? std::lround(std::min(height, 1.0) * (kBars.size() - 1)) : 0];
}

}  // namespace

StepColumns::StepColumns(int64_t first, int64_t last, int64_t most)
    : first_(first), last_(last), count_(std::clamp<int64_t>(last - first + 1, 1, most)) {}

int64_t StepColumns::column_of(int64_t step) const {
  return (std::clamp(step, first_, last_) - first_) * count_ / (last_ - first_ + 1);
}

bool needs_log_scale(const Extremes& range) {
  return range.lowest.value > 0 && range.highest.value > 10 * range.lowest.value;
}

std::string sparkline(const Curve& curve, const StepColumns& columns, const Extremes& range) {
  std::map<int64_t, double> highest;
  for (const CurvePoint& point : between(curve, columns.first(), columns.last())) {
    const double value = std::isfinite(point.value) ? point.value : INFINITY;
    double& known = highest.emplace(columns.column_of(point.step), value).first->second;
    known = std::max(known, value);
  }
  std::string bars;
  const char* filler = " ";
  int64_t column = 0;
  for (const auto& [at, value] : highest) {
    // Some measures are taken only now and then.
    for (; column < at; ++column) {
      bars += filler;
    }
    bars += bar_for(value, range);
    filler = std::isfinite(value) ? bar_for(value, range) : " ";
    ++column;
  }
  return bars.append(columns.count() - column, ' ');
}

}  // namespace nanhunt
