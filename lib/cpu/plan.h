// A plan: the stages that compute one body, for given strides of its operands and destinations. It
// is made once and run many times, so it refers to buffers by number and not by address.
#pragma once

#include <functional>
#include <set>
#include <span>
#include <vector>

#include "cpu/buffer_pool.h"
#include "tensor/counts.h"
#include "tensor/thread_pool.h"

namespace nanhunt::cpu {

// A tensor in a plan: a layout within a numbered buffer.
struct TensorRef {
  int buffer = 0;
  DType dtype = DType::Float32;
  Layout layout;

  const Shape& shape() const { return layout.shape; }
  int64_t size() const { return layout.size(); }
  TensorRef with_layout(Layout other) const { return {buffer, dtype, std::move(other)}; }
  TensorRef broadcast_to(const Shape& target) const {
    return with_layout(layout.broadcast_to(target));
  }
};

// What a stage gets when the plan runs.
struct RunContext {
  ThreadPool& threads;
  std::span<std::byte* const> buffers;
  std::span<Counts> counts;  // One for each destination.

  // Does not own its memory.
  Tensor tensor(const TensorRef& ref) const {
    return {ref.dtype, ref.layout, {std::shared_ptr<void>(), buffers[ref.buffer]}};
  }
};

inline constexpr int kNotScanned = -1;

class Plan {
 public:
  using Action = std::function<void(const RunContext&)>;
  using Kernel =
      std::function<void(ThreadPool&, std::span<const Tensor> args, const Tensor& result)>;

  // Keeps only their types and strides.
  Plan(std::span<const Tensor> operands, std::span<const Tensor> destinations);

  const TensorRef& operand(size_t number) const { return operands_[number]; }
  const std::vector<TensorRef>& destinations() const { return destinations_; }
  // Whether it is a destination without memory, which is only counted. Only a loop may store to it.
  bool is_only_scanned(const TensorRef& ref) const { return only_scanned_.contains(ref.buffer); }

  // Allocated before the first stage that uses it, and freed after the last.
  TensorRef temporary(DType dtype, const Layout& dense);
  TensorRef temporary(DType dtype, const Shape& shape) {
    return temporary(dtype, Layout::row_major(shape));
  }
  TensorRef constant(const Tensor& scalar);

  // A stage that uses those buffers. It must declare what it writes with `scan_when_written`.
  void add_stage(const std::vector<int>& buffers, Action action);
  // The entry of RunContext::counts to which the stage that writes `ref` must add the counts of
  // what it writes, or kNotScanned.
  int scan_when_written(const TensorRef& ref);
  // A stage that writes or updates `result` without counting NaN and Inf.
  void add_kernel(std::vector<TensorRef> args, const TensorRef& result, Kernel kernel);
  // Call after the last stage is added.
  void finish();

  bool accepts(std::span<const Tensor> operands, std::span<const Tensor> destinations) const;
  std::vector<Counts> run(ThreadPool& threads, BufferPool& pool, std::span<const Tensor> operands,
                          std::span<const Tensor> destinations);

 private:
  struct Stage {
    Action action;
    std::vector<int> allocated{};
    std::vector<int> freed{};
  };
  struct Temporary {
    int buffer;
    int64_t bytes;
    int first_stage = -1;
    int last_stage = -1;
  };

  int add_buffer(std::byte* address);
  int destination_of(const TensorRef& ref) const;
  void run_stages(const RunContext& context, BufferPool& pool);

  std::vector<TensorRef> operands_;
  std::vector<TensorRef> destinations_;
  std::set<int> only_scanned_;
  // For each destination, the elements that were scanned as they were written.
  std::vector<int64_t> scanned_;
  std::vector<bool> needs_scan_;
  std::vector<Tensor> constants_;
  std::vector<Temporary> temporaries_;
  std::vector<int> temporary_of_;  // For each buffer, or -1.
  std::vector<std::byte*> buffers_;
  std::vector<Stage> stages_;
};

}  // namespace nanhunt::cpu
