#include "replay/body_values.h"

#include <algorithm>

namespace nanhunt {

BodyValues::BodyValues(Replay& replay, int op)
    : replay_(replay), op_(op), body_(*replay.body(op)), values_(body_.slot_count()) {}

const Tensor& BodyValues::at(int slot) {
  // A list rather than recursion, since a body can be long.
  std::vector<int> pending = {slot};
  while (!pending.empty()) {
    const int next = pending.back();
    if (values_[next]) {
      pending.pop_back();
      continue;
    }
    if (body_.is_input(next)) {
      values_[next] = replay_.operand(op_, next);
      continue;
    }
    const std::vector<int>& args = body_.node(next).args;
    const auto missing = std::ranges::find_if(args, [&](int arg) { return !values_[arg]; });
    if (missing != args.end()) {
      pending.push_back(*missing);
      continue;
    }
    std::vector<Tensor> tensors;
    tensors.reserve(args.size());
    for (const int arg : args) {
      tensors.push_back(values_[arg]);
    }
    replay_.charge(work_of(body_, next));
    try {
      values_[next] = replay_.backend().evaluate(body_, next, tensors);
    } catch (const KernelFault& fault) {
      throw Unavailable(fault.what());
    }
  }
  return values_[slot];
}

}  // namespace nanhunt
