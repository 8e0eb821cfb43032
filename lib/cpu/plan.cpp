#include "cpu/plan.h"

#include <algorithm>
#include <utility>

#include "cpu/scan.h"

namespace nanhunt::cpu {

Plan::Plan(std::span<const Tensor> operands, std::span<const Tensor> destinations)
    : scanned_(destinations.size()), needs_scan_(destinations.size()) {
  const auto ref_of = [this](const Tensor& tensor) {
    return TensorRef{add_buffer(nullptr), tensor.dtype, {tensor.shape(), tensor.layout.strides, 0}};
  };
  std::ranges::transform(operands, std::back_inserter(operands_), ref_of);
  std::ranges::transform(destinations, std::back_inserter(destinations_), ref_of);
  for (size_t number = 0; number < destinations.size(); ++number) {
    if (!destinations[number] && destinations[number].size() > 0) {
      only_scanned_.insert(destinations_[number].buffer);
    }
  }
}

int Plan::add_buffer(std::byte* address) {
  buffers_.push_back(address);
  temporary_of_.push_back(-1);
  return static_cast<int>(buffers_.size()) - 1;
}

TensorRef Plan::temporary(DType dtype, const Layout& dense) {
  const int buffer = add_buffer(nullptr);
  temporary_of_[buffer] = static_cast<int>(temporaries_.size());
  temporaries_.push_back({buffer, dense.size() * info(dtype).bytes});
  return {buffer, dtype, dense};
}

TensorRef Plan::constant(const Tensor& scalar) {
  constants_.push_back(scalar);
  return {add_buffer(scalar.memory.get()), scalar.dtype, scalar.layout};
}

void Plan::add_stage(const std::vector<int>& buffers, Action action) {
  for (const int buffer : buffers) {
    if (temporary_of_[buffer] >= 0) {
      Temporary& temporary = temporaries_[temporary_of_[buffer]];
      temporary.last_stage = static_cast<int>(stages_.size());
      if (temporary.first_stage < 0) {
        temporary.first_stage = temporary.last_stage;
      }
    }
  }
  stages_.push_back({std::move(action)});
}

int Plan::destination_of(const TensorRef& ref) const {
  const int number = ref.buffer - static_cast<int>(operands_.size());
  const bool is_destination = number >= 0 && number < std::ssize(destinations_);
  return is_destination && is_inexact(ref.dtype) ? number : kNotScanned;
}

int Plan::scan_when_written(const TensorRef& ref) {
  const int number = destination_of(ref);
  if (number != kNotScanned) {
    scanned_[number] += ref.size();
  }
  return number;
}

void Plan::add_kernel(std::vector<TensorRef> args, const TensorRef& result, Kernel kernel) {
  if (const int number = destination_of(result); number != kNotScanned) {
    needs_scan_[number] = true;
  }
  std::vector<int> buffers = {result.buffer};
  for (const TensorRef& arg : args) {
    buffers.push_back(arg.buffer);
  }
  add_stage(buffers, [args = std::move(args), result, kernel = std::move(kernel)](auto& context) {
    std::vector<Tensor> tensors;
    tensors.reserve(args.size());
    for (const TensorRef& arg : args) {
      tensors.push_back(context.tensor(arg));
    }
    kernel(context.threads, tensors, context.tensor(result));
  });
}

void Plan::finish() {
  for (size_t number = 0; number < destinations_.size(); ++number) {
    const TensorRef& ref = destinations_[number];
    // Counts taken while writing are right only if each element was written exactly once.
    if (is_inexact(ref.dtype) && (needs_scan_[number] || scanned_[number] != ref.size())) {
      add_stage({}, [number, ref](const RunContext& context) {
        context.counts[number] = scan_tensor(context.threads, context.tensor(ref));
      });
    }
  }
  for (int number = 0; number < std::ssize(temporaries_); ++number) {
    if (temporaries_[number].first_stage >= 0) {
      stages_[temporaries_[number].first_stage].allocated.push_back(number);
      stages_[temporaries_[number].last_stage].freed.push_back(number);
    }
  }
}

bool Plan::accepts(std::span<const Tensor> operands, std::span<const Tensor> destinations) const {
  const auto same_strides = [](const Tensor& tensor, const TensorRef& ref) {
    return tensor.layout.strides == ref.layout.strides;
  };
  const auto same_kind = [&](const Tensor& tensor, const TensorRef& ref) {
    return same_strides(tensor, ref) && (tensor.size() == 0 || !tensor == is_only_scanned(ref));
  };
  return std::ranges::equal(operands, operands_, same_strides) &&
         std::ranges::equal(destinations, destinations_, same_kind);
}

std::vector<Counts> Plan::run(ThreadPool& threads, BufferPool& pool,
                              std::span<const Tensor> operands,
                              std::span<const Tensor> destinations) {
  size_t buffer = 0;
  for (const std::span<const Tensor> tensors : {operands, destinations}) {
    for (const Tensor& tensor : tensors) {
      buffers_[buffer++] = tensor.memory.get() + tensor.layout.offset * info(tensor.dtype).bytes;
    }
  }
  std::vector<Counts> counts(destinations.size());
  try {
    run_stages({threads, buffers_, counts}, pool);
  } catch (...) {
    for (const Temporary& temporary : temporaries_) {
      if (std::byte* memory = std::exchange(buffers_[temporary.buffer], nullptr)) {
        pool.release(memory, temporary.bytes);
      }
    }
    throw;
  }
  return counts;
}

void Plan::run_stages(const RunContext& context, BufferPool& pool) {
  for (const Stage& stage : stages_) {
    for (const int number : stage.allocated) {
      buffers_[temporaries_[number].buffer] = pool.acquire(temporaries_[number].bytes);
    }
    stage.action(context);
    for (const int number : stage.freed) {
      const Temporary& temporary = temporaries_[number];
      pool.release(std::exchange(buffers_[temporary.buffer], nullptr), temporary.bytes);
    }
  }
}

}  // namespace nanhunt::cpu
