#include "cpu/plan.h"

#include <algorithm>
#include <utility>

#include "cpu/scan.h"

namespace nanhunt::cpu {

Plan::Plan(std::span<const Tensor> operands, std::span<const Tensor> destinations)
    : scanned_(destinations.size()), needs_scan_(destinations.size()) {
  const auto place_of = [this](const Tensor& tensor) {
    return Place{add_buffer(nullptr), tensor.dtype, {tensor.shape(), tensor.layout.strides, 0}};
  };
  std::ranges::transform(operands, std::back_inserter(operands_), place_of);
  std::ranges::transform(destinations, std::back_inserter(destinations_), place_of);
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

Place Plan::temporary(DType dtype, const Layout& dense) {
  const int buffer = add_buffer(nullptr);
  temporary_of_[buffer] = static_cast<int>(temporaries_.size());
  temporaries_.push_back({buffer, dense.size() * info(dtype).bytes});
  return {buffer, dtype, dense};
}

Place Plan::constant(const Tensor& scalar) {
  constants_.push_back(scalar);
  return {add_buffer(scalar.memory.get()), scalar.dtype, scalar.layout};
}

void Plan::add_step(const std::vector<int>& buffers, Action action) {
  for (const int buffer : buffers) {
    if (temporary_of_[buffer] >= 0) {
      Temporary& temporary = temporaries_[temporary_of_[buffer]];
      temporary.last_step = static_cast<int>(steps_.size());
      if (temporary.first_step < 0) {
        temporary.first_step = temporary.last_step;
      }
    }
  }
  steps_.push_back({std::move(action)});
}

int Plan::destination_of(const Place& place) const {
  const int number = place.buffer - static_cast<int>(operands_.size());
  const bool is_destination = number >= 0 && number < std::ssize(destinations_);
  return is_destination && is_inexact(place.dtype) ? number : kNotScanned;
}

int Plan::scan_when_written(const Place& place) {
  const int number = destination_of(place);
  if (number != kNotScanned) {
    scanned_[number] += place.size();
  }
  return number;
}

void Plan::add_kernel(std::vector<Place> args, const Place& result, Kernel kernel) {
  if (const int number = destination_of(result); number != kNotScanned) {
    needs_scan_[number] = true;
  }
  std::vector<int> buffers = {result.buffer};
  for (const Place& arg : args) {
    buffers.push_back(arg.buffer);
  }
  add_step(buffers, [args = std::move(args), result, kernel = std::move(kernel)](auto& frame) {
    std::vector<Tensor> tensors;
    tensors.reserve(args.size());
    for (const Place& arg : args) {
      tensors.push_back(frame.tensor(arg));
    }
    kernel(frame.threads, tensors, frame.tensor(result));
  });
}

void Plan::finish() {
  for (size_t number = 0; number < destinations_.size(); ++number) {
    const Place& place = destinations_[number];
    // Counts made on the way hold only if each element was written exactly once.
    if (is_inexact(place.dtype) && (needs_scan_[number] || scanned_[number] != place.size())) {
      add_step({}, [number, place](const Frame& frame) {
        frame.counts[number] = scan_tensor(frame.threads, frame.tensor(place));
      });
    }
  }
  for (int number = 0; number < std::ssize(temporaries_); ++number) {
    if (temporaries_[number].first_step >= 0) {
      steps_[temporaries_[number].first_step].allocated.push_back(number);
      steps_[temporaries_[number].last_step].freed.push_back(number);
    }
  }
}

bool Plan::accepts(std::span<const Tensor> operands, std::span<const Tensor> destinations) const {
  const auto same_strides = [](const Tensor& tensor, const Place& place) {
    return tensor.layout.strides == place.layout.strides;
  };
  const auto same_kind = [&](const Tensor& tensor, const Place& place) {
    return same_strides(tensor, place) && (tensor.size() == 0 || !tensor == is_only_scanned(place));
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
    run_steps({threads, buffers_, counts}, pool);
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

void Plan::run_steps(const Frame& frame, BufferPool& pool) {
  for (const Step& step : steps_) {
    for (const int number : step.allocated) {
      buffers_[temporaries_[number].buffer] = pool.acquire(temporaries_[number].bytes);
    }
    step.action(frame);
    for (const int number : step.freed) {
      const Temporary& temporary = temporaries_[number];
      pool.release(std::exchange(buffers_[temporary.buffer], nullptr), temporary.bytes);
    }
  }
}

}  // namespace nanhunt::cpu
