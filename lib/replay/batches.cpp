// How the executor hands ops to its backend: one by one, or to a device in batches.
#include <algorithm>

#include "kernels/run_in_blocks.h"
#include "replay/replay.h"

namespace nanhunt {
namespace {

// A batch frees nothing until it has ended, because what is kept depends on the counts.
constexpr int64_t kBatchBytes = int64_t{512} << 20;
constexpr size_t kBatchOps = 512;

// Its operands are read on the host, so no later op may have overwritten them.
bool is_decision(const Trace& trace, int op) {
  return trace.site(op).kind == OpKind::Fetch &&
         std::ranges::any_of(trace.operands(op), [&](const View& operand) {
           return !is_inexact(trace.type(operand).dtype);
         });
}

}  // namespace

std::vector<Completion> Replay::run_batch(std::span<const int> ops) {
  if (device_ != nullptr) {
    return run_batch_on_device(ops);
  }
  const int op = ops.front();
  std::vector<Completion> batch(1);
  if (body(op) == nullptr) {
    batch[0].counts = take_stored_results(op);
    return batch;
  }
  try {
    const Binding binding = bind(op);
    batch[0].counts = run_in_blocks(backend_, *body(op), binding.operands, binding.destinations);
    hold_results(op, binding);
  } catch (const KernelFault& fault) {
    batch[0].fault = fault;
  }
  return batch;
}

std::vector<Completion> Replay::run_batch_on_device(std::span<const int> ops) {
  std::vector<Completion> batch;
  std::vector<StartedBlocks> started;
  int64_t bytes = 0;
  for (const int op : ops) {
    batch.emplace_back();
    if (body(op) == nullptr) {
      batch.back().counts = take_stored_results(op);
    } else {
      const Binding binding = bind(op);
      const auto blocks = blocks_to_run(backend_, *body(op));
      started.push_back(start_in_blocks(*device_, *body(op), blocks.get(), binding.operands,
                                        binding.destinations));
      hold_results(op, binding);
    }
    for (const Result& result : trace_.results(op)) {
      bytes += trace_.layout(result.view).size() * info(trace_.type(result.view).dtype).bytes;
    }
    if (bytes >= kBatchBytes || batch.size() == kBatchOps || is_decision(trace_, op)) {
      break;
    }
  }
  // From the end, since a batch that an exception cut short may have left some before these.
  std::vector<Completion> finished = device_->finish();
  for (size_t i = batch.size(); i-- > 0;) {
    if (body(ops[i]) != nullptr) {
      const size_t count = started.back().count();
      batch[i] = started.back().joined(std::span(finished).last(count));
      finished.resize(finished.size() - count);
      started.pop_back();
    }
  }
  return batch;
}

void Replay::drop_results(std::span<const int> ops) {
  for (const int op : ops) {
    for (const Result& result : trace_.results(op)) {
      if (!held_[result.view.value].kept) {
        held_[result.view.value] = {};
      }
    }
  }
}

}  // namespace nanhunt
