#include "trace/logged_history.h"

#include "trace/json_fields.h"

namespace nanhunt {
namespace {

int64_t logged_step(const Json& json, std::string_view what) {
  const int64_t step = as_integer(json, what);
  require(step >= -kLargestStep && step <= kLargestStep, "'", what, "' cannot hold ", step);
  return step;
}

}  // namespace

void add_history(const Fields& line, LoggedWatcher& watcher) {
  const int64_t last = logged_step(line.at("step"), "step");
  for (size_t measure = 0; measure < kMeasureNames.size(); ++measure) {
    const std::string name(kMeasureNames[measure]);
    const Json& pairs = line.list(name.c_str());
    require(pairs.size() % 2 == 0, "'", name, "' must hold pairs of numbers");
    for (size_t at = 0; at < pairs.size(); at += 2) {
      watcher.curves[measure].push_back(
          {last - logged_step(pairs[at], name), as_number(pairs[at + 1], name)});
    }
  }
}

void add_norms(const Fields& line, LoggedWatcher& watcher) {
  constexpr std::array<std::string_view, 2> kKinds = {"weights", "gradients"};
  ParameterCurves& all = watcher.norms[logged_step(line.at("step"), "step")];
  auto& curves = line.choice<size_t>("of", kKinds) == 0 ? all.weights : all.gradients;
  const Json& steps = line.list("steps");
  require(line.at("norms").is_object(), "'norms' must be an object");
  for (const auto& [name, norms] : line.at("norms").items()) {
    require(as_list(norms, "norms").size() == steps.size(), "'norms' must have one for each step");
    Curve curve;
    for (size_t at = 0; at < steps.size(); ++at) {
      if (!norms[at].is_null()) {
        curve.push_back({logged_step(steps[at], "steps"), as_number(norms[at], "norms")});
      }
    }
    sort_by_step(curve);
    curves[name] = std::move(curve);
  }
}

}  // namespace nanhunt
