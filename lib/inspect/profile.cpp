#include "inspect/profile.h"

#include "blame/symptom.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr int64_t kMostRows = 48;
constexpr int64_t kMostColumns = 96;

std::shared_ptr<const ElementMap> map_of(const Tensor& tensor, std::string subject) {
  const Mask classes = classify(tensor);
  if (!any(classes)) {
    return nullptr;
  }
  const int64_t columns = tensor.shape().empty() ? 1 : tensor.shape().back();
  const int64_t rows = tensor.size() / columns;
  ElementMap map{std::move(subject),
                 tensor.shape(),
                 std::min(rows, kMostRows),
                 std::min(columns, kMostColumns),
                 {}};
  map.cells.resize(map.height * map.width);
  for (int64_t at = 0; at < tensor.size(); ++at) {
    if (classes[at] != kFinite) {
      const int64_t row = at / columns * map.height / rows;
      map.cells[row * map.width + at % columns * map.width / columns] |= classes[at];
    }
  }
  return std::make_shared<ElementMap>(std::move(map));
}

// Higher for more bad elements, and then for a value nearer to its type's limit.
std::pair<int64_t, double> badness_of(const std::optional<Counts>& counts, DType dtype) {
  if (!counts || !is_inexact(dtype)) {
    return {0, -1};
  }
  return {counts->bad(), counts->max_abs / info(dtype).largest};
}

class Profiler {
 public:
  explicit Profiler(Replay& replay) : replay_(replay), trace_(replay.trace()) {}

  StepProfile profile() {
    profile_.ops.reserve(trace_.op_count());
    for (int op = 0; op < trace_.op_count(); ++op) {
      add_op(op);
    }
    return std::move(profile_);
  }

 private:
  void add_op(int op) {
    const auto [site, is_new] = sites_.emplace(trace_.ops[op].site, profile_.sites.size());
    if (is_new) {
      profile_.sites.push_back(summarize(trace_, op));
    }
    ProfiledOp entry{site->second, kNone, {}};
    std::pair<int64_t, double> worst;
    for (const Result& result : trace_.results(op)) {
      const TensorType& type = trace_.type(result.view);
      const std::optional<Counts> counts = replay_.known_counts(result.view.value);
      if (entry.type == kNone || badness_of(counts, type.dtype) > worst) {
        worst = badness_of(counts, type.dtype);
        entry = {site->second, number_of(type), counts};
      }
    }
    profile_.ops.push_back(entry);
  }

  int number_of(const TensorType& type) {
    const auto [entry, is_new] =
        types_.emplace(std::pair(type.dtype, type.shape), profile_.types.size());
    if (is_new) {
      profile_.types.push_back(type);
    }
    return entry->second;
  }

  Replay& replay_;
  const Trace& trace_;
  StepProfile profile_;
  std::unordered_map<int, int> sites_;
  std::map<std::pair<DType, Shape>, int> types_;
};

}  // namespace

std::shared_ptr<const ElementMap> map_bad_elements(Replay& replay, const Finding& finding) {
  const Trace& trace = replay.trace();
  if (finding.trace != trace.path) {
    return nullptr;
  }
  try {
    if (const auto input = trace.input_by_name.find(finding.tensor);
        !finding.tensor.empty() && input != trace.input_by_name.end()) {
      return map_of(replay.read(trace.inputs[input->second].view), finding.tensor);
    }
    if (!finding.op) {
      return nullptr;
    }
    for (const Result& result : trace.results(finding.op->index)) {
      // A later finding was seen with the earlier ones made harmless, and may look different here.
      const std::optional<Counts> counts = replay.known_counts(result.view.value);
      if (counts && counts->bad() > 0 && counts->bad() == finding.op->counts.bad()) {
        return map_of(replay.read(result.view), "the result of " + finding.op->name);
      }
    }
  } catch (const Unavailable&) {
    return nullptr;
  }
  return nullptr;
}

void add_profile(Replay& replay, Report& report) {
  report.profile = std::make_shared<StepProfile>(Profiler(replay).profile());
  for (Finding& finding : report.findings) {
    if (!finding.bad_elements) {
      finding.bad_elements = map_bad_elements(replay, finding);
    }
  }
}

}  // namespace nanhunt
