#include "graph/trace.h"

namespace nanhunt {

std::vector<Frame> Trace::stack(int op) const {
  std::vector<Frame> found;
  if (site(op).stack != kNone) {
    for (const int frame : stacks[site(op).stack]) {
      found.push_back(frames[frame]);
    }
  }
  return found;
}

const Frame* Trace::location(int op) const {
  if (site(op).stack == kNone || stacks[site(op).stack].empty()) {
    return nullptr;
  }
  const std::vector<int>& numbers = stacks[site(op).stack];
  for (const int frame : numbers) {
    if (frames[frame].user) {
      return &frames[frame];
    }
  }
  return &frames[numbers.front()];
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
