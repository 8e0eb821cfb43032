#include "diff/step_pair.h"

namespace nanhunt {
namespace {

bool is_narrow_body(const Body& body) {
  for (int slot = 0; slot < body.slot_count(); ++slot) {
    if (is_narrow_float(body.type(slot).dtype) || (!body.is_input(slot) && body.node(slot).tf32)) {
      return true;
    }
  }
  return false;
}

}  // namespace

StepPair::StepPair(Both<std::shared_ptr<Session>> opened, Pairing paired)
    : sessions(std::move(opened)),
      traces{&sessions[kA]->trace(), &sessions[kB]->trace()},
      pairing(std::move(paired)),
      bodies(wide_bodies(traces)) {
  for (const size_t side : kSides) {
    const Trace& own = trace(side);
    loss_counts[side] = std::ranges::count(own.outputs, OutputRole::Loss, &Output::role);
    has_narrow_floats |= std::ranges::any_of(own.bodies, is_narrow_body) ||
                         std::ranges::any_of(own.values, is_narrow_float, &ValueInfo::dtype);
    matters[side] = values_that_matter(own);
    first_reader[side].resize(own.values.size(), kNone);
    for (int op = own.op_count() - 1; op >= 0; --op) {
      // A checkpoint or a log may read it first, but says less.
      const bool is_used = std::ranges::any_of(
          own.results(op), [&](const Result& result) { return matters[side][result.view.value]; });
      own.for_each_read(op, [&](int value) {
        int& reader = first_reader[side][value];
        reader = is_used || reader == kNone ? op : reader;
      });
    }
  }
}

const WideBody* StepPair::wide_body(size_t side, int op) const {
  const int body = trace(side).ops[op].body;
  return body == kNone ? nullptr : &bodies[side][body];
}

Tensor StepPair::buffer_of_leaf(size_t side, int value) const {
  if (side == kA && completed_leaves.contains(value)) {
    return completed_leaves.at(value);
  }
  const Leaf& leaf = trace(side).leaves[value];
  return leaf.tensor == kNone ? Tensor::zeros(leaf.dtype, {leaf.size})
                              : contents_of(trace(side), {value, Layout::row_major({leaf.size})});
}

double StepPair::kernel_tolerance() const {
  return (has_narrow_floats ? 0.05 : 1e-4) + kDriftAmplification * drift;
}

int largest_result(const Trace& trace, int op) {
  const auto size_of = [&](const Result& result) { return trace.values[result.view.value].size; };
  return std::ranges::max_element(trace.results(op), {}, size_of)->view.value;
}

std::vector<Tensor> operands_for(Backend& cpu, const Trace& trace, int op, const Body& body,
                                 const std::function<Tensor(int value)>& buffer) {
  std::vector<Tensor> operands;
  for (const View& view : trace.operands(op)) {
    const DType dtype = body.type(static_cast<int>(operands.size())).dtype;
    const Tensor whole = buffer(view.value);
    const Layout layout = trace.layout(view);
    // Converting the buffer keeps the strides, and so a product's speed and a broadcast's size.
    operands.push_back(layout.size() >= whole.size()
                           ? cpu.convert(whole, dtype).with_layout(layout)
                           : cpu.convert(whole.with_layout(layout), dtype));
  }
  return operands;
}

}  // namespace nanhunt
