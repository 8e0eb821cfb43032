#include "graph/trace.h"

#include <algorithm>

namespace nanhunt {
namespace {

// Frames under these paths belong to a framework or to Keras's thin wrappers of ops, so they are
// not shown as library code.
constexpr std::array<std::string_view, 12> kFrameworkPaths = {"torch/",
                                                              "functorch/",
                                                              "jax/",
                                                              "jaxlib/",
                                                              "tensorflow/",
                                                              "numpy/",
                                                              "keras/src/backend/",
                                                              "keras/src/ops/",
                                                              "keras/src/utils/",
                                                              "tf_keras/src/backend.py",
                                                              "tf_keras/src/utils/",
                                                              "nanhunt/"};

bool is_in_library(const Frame& frame) {
  constexpr std::string_view kInstalled = "-packages/";
  const size_t at = frame.file.rfind(kInstalled);
  if (frame.user || at == std::string::npos) {
    return false;
  }
  const std::string_view path = std::string_view(frame.file).substr(at + kInstalled.size());
  return std::ranges::none_of(kFrameworkPaths,
                              [&](std::string_view own) { return path.starts_with(own); });
}

}  // namespace

const StoredTensor* Trace::stored_as(int value) const {
  if (is_leaf(value)) {
    return leaves[value].tensor == kNone ? nullptr : &tensors[leaves[value].tensor];
  }
  const auto found = stored.find(value);
  return found == stored.end() ? nullptr : &tensors[found->second];
}

const Excerpt* Trace::excerpt_of(int value) const {
  const StoredTensor* tensor = stored_as(value);
  return tensor != nullptr && tensor->excerpt ? &*tensor->excerpt : nullptr;
}

bool Trace::is_partial() const {
  if (std::ranges::all_of(extents.of_ops, &Extent::is_whole)) {
    return false;
  }
  const auto precedes_update = [](const Output& output) {
    return output.role <= OutputRole::Gradient;
  };
  const bool failed_before_update =
      summary.spike ||
      (summary.symptom && (summary.symptom->kind == "loss" || summary.symptom->kind == "gradient"));
  return !failed_before_update || raised || std::ranges::none_of(outputs, precedes_update) ||
         std::ranges::any_of(outputs, [&](const Output& output) {
           return precedes_update(output) && extents.follows_omission[output.view.value];
         });
}

std::vector<Frame> Trace::stack(int op) const {
  std::vector<Frame> found;
  if (site(op).stack != kNone) {
    for (const int frame : stacks[site(op).stack]) {
      found.push_back(frames[frame]);
    }
  }
  return found;
}

const Frame* Trace::location_in(int stack) const {
  if (stack == kNone || stacks[stack].empty()) {
    return nullptr;
  }
  const std::vector<int>& numbers = stacks[stack];
  for (const int frame : numbers) {
    if (frames[frame].user) {
      return &frames[frame];
    }
  }
  return &frames[numbers.front()];
}

std::optional<Frame> Trace::full_location(int op) const {
  if (location(op) == nullptr) {
    return std::nullopt;
  }
  Frame found = *location(op);
  for (const int frame : stacks[site(op).stack]) {
    if (is_in_library(frames[frame])) {
      found.library = std::make_shared<Frame>(frames[frame]);
    }
    if (found.library || frames[frame].user) {
      break;
    }
  }
  return found;
}

const Input* Trace::earlier_version(const Output& output) const {
  constexpr std::string_view kPrefix = "new.";
  if (output.role != OutputRole::State || !output.name.starts_with(kPrefix)) {
    return nullptr;
  }
  const auto found = input_by_name.find(output.name.substr(kPrefix.size()));
  return found == input_by_name.end() ? nullptr : &inputs[found->second];
}

bool Trace::same_call(int op, int other) const {
  const Site& a = site(op);
  const Site& b = site(other);
  if (op == other || location(op) == nullptr || location(other) == nullptr) {
    return op == other;
  }
  // One line of the user's can reach many lines of a library, so compare those too.
  return a.name == b.name && a.phase == b.phase && location(op) == location(other) &&
         stacks[a.stack].front() == stacks[b.stack].front();
}

}  // namespace nanhunt
