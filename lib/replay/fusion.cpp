// Large element ops that follow each other run as one body, as in an activation or an update. Each
// result is still counted, but only those that are read later go to memory.
#include <algorithm>

#include "replay/replay.h"

namespace nanhunt {
namespace {

// The blocks of more results would not fit the first-level cache.
constexpr size_t kMostFused = 12;

bool is_same_view(const Trace& trace, const View& first, const View& second) {
  return first.value == second.value && trace.layout(first) == trace.layout(second);
}

// Such as the fetch of a step count, in the middle of an update.
bool does_nothing(const Trace& trace, int op) {
  return trace.body(op) == nullptr && trace.results(op).empty() &&
         std::ranges::all_of(trace.operands(op),
                             [&](const View& view) { return is_inexact(trace.type(view).dtype); });
}

// Gives the slot of the body's output.
int append(const Body& body, std::vector<int> slots, Body& fused) {
  for (Node node : body.nodes()) {
    for (int& arg : node.args) {
      arg = slots[arg];
    }
    slots.push_back(fused.add(std::move(node)));
  }
  return slots[body.outputs().front()];
}

}  // namespace

bool Replay::is_large_pass(int op) const {
  const std::span<const Result> results = trace_.results(op);
  if (results.size() != 1 || results[0].base != kNone || edits_.ops.contains(op) ||
      trace_.stored.contains(results[0].view.value)) {
    return false;
  }
  return trace_.layout(results[0].view).size() >= kLargeElements && is_one_pass(trace_.body(op));
}

std::span<const int> Replay::fusable_start(std::span<const int> ops) const {
  const int first = ops.front();
  // A fused result may never reach memory, and then cannot be kept or cached.
  const bool may_be_kept = retention_ && (!is_large_step_ || retention_->may_keep_from(first));
  if (device_ != nullptr || options_.on_op || options_.on_output || may_be_kept ||
      !is_large_pass(first)) {
    return {};
  }
  const auto result_of = [&](int op) { return trace_.results(op).front().view; };
  std::vector<View> made;
  const auto can_read = [&](const View& operand, const TensorType& type) {
    const auto own = std::ranges::find(made, operand.value, &View::value);
    return own == made.end() ? is_available(operand.value) && trace_.type(operand) == type
                             : is_same_view(trace_, *own, operand) && trace_.type(operand) == type;
  };
  size_t count = 0;
  for (size_t i = 0; i < std::min(ops.size(), kMostFused); ++i) {
    const int op = ops[i];
    if (does_nothing(trace_, op)) {
      continue;
    }
    if (!is_large_pass(op)) {
      break;
    }
    const Body& code = *body(op);
    bool fits = code.type(code.outputs().front()) == trace_.type(result_of(op)) &&
                trace_.type(result_of(op)).shape == trace_.type(result_of(first)).shape &&
                code.flush_denormals == body(first)->flush_denormals;
    for (int input = 0; input < code.input_count(); ++input) {
      fits = fits && can_read(trace_.operands(op)[input], code.type(input));
    }
    if (!fits) {
      break;
    }
    made.push_back(result_of(op));
    count = i + 1;
  }
  return ops.first(made.size() > 1 ? count : 0);
}

bool Replay::needs_only_counts(int value, int after_op) const {
  const auto [first, last] = outputs_by_value_.equal_range(value);
  return last_use_[value] <= after_op && std::all_of(first, last, [&](const auto& entry) {
           const Output& output = trace_.outputs[entry.second];
           return output.role != OutputRole::Loss && has_counts_of_result(output);
         });
}

std::vector<Completion> Replay::run_fused(std::span<const int> ops) {
  std::vector<View> views;
  std::vector<TensorType> types;
  std::vector<Tensor> operands;
  const auto slot_of = [&](const View& view) {
    const auto is_it = [&](const View& other) { return is_same_view(trace_, view, other); };
    return std::ranges::find_if(views, is_it) - views.begin();
  };
  for (const int op : ops) {
    for (const View& view : body(op) == nullptr ? std::span<const View>{} : trace_.operands(op)) {
      if (!std::ranges::binary_search(ops, trace_.producer(view.value)) &&
          slot_of(view) == std::ssize(views)) {
        views.push_back(view);
        types.push_back(trace_.type(view));
        operands.push_back(converted(for_backend(view.value).with_layout(trace_.layout(view)),
                                     types.back().dtype));
      }
    }
  }

  Body fused(std::move(types));
  fused.flush_denormals = body(ops.front())->flush_denormals;
  std::unordered_map<int, int> made;  // The slot of each result.
  std::vector<Tensor> destinations;
  for (const int op : ops) {
    if (body(op) == nullptr) {
      continue;
    }
    std::vector<int> slots;
    for (const View& view : trace_.operands(op)) {
      slots.push_back(made.contains(view.value) ? made[view.value]
                                                : static_cast<int>(slot_of(view)));
    }
    const View& result = trace_.results(op).front().view;
    fused.add_output(made[result.value] = append(*body(op), std::move(slots), fused));
    const auto& [dtype, shape] = trace_.type(result);
    destinations.push_back(needs_only_counts(result.value, ops.back())
                               ? Tensor{dtype, {shape, Shape(shape.size()), 0}, nullptr}
                               : backend_.allocate(dtype, {trace_.values[result.value].size})
                                     .with_layout(trace_.layout(result)));
  }

  const std::vector<Counts> counts = backend_.run(fused, operands, destinations);
  std::vector<Completion> batch(ops.size());
  for (size_t i = 0, output = 0; i < ops.size(); ++i) {
    if (body(ops[i]) != nullptr) {
      batch[i].counts = {counts[output]};
      hold(trace_.results(ops[i]).front().view.value, destinations[output++], true);
    }
  }
  return batch;
}

}  // namespace nanhunt
