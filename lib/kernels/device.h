// A backend with memory of its own, which works while the host goes on.
#pragma once

#include <map>
#include <optional>

#include "kernels/backend.h"

namespace nanhunt {

// The outcome of one body.
struct Completion {
  std::vector<Counts> counts;
  std::optional<KernelFault> fault;
};

// Every method takes tensors in either memory. `allocate` gives the device's, which the host cannot
// read. `evaluate` gives the device's if an argument is there, and else the host's.
class Device : public Backend {
 public:
  // Whether the tensor is in the device's memory.
  virtual bool holds(const Tensor& tensor) const = 0;
  // Each gives the tensor itself if it is there already, and else a copy with the same strides.
  virtual Tensor to_device(const Tensor& tensor) = 0;
  virtual Tensor to_host(const Tensor& tensor) = 0;

  // Like `run`, for destinations on the device, but it does not wait. Bodies run in the order
  // started. Those after a fault still run, safely, on undefined values.
  virtual void start(const Body& body, std::span<const Tensor> operands,
                     std::span<const Tensor> destinations) = 0;
  // Waits, and gives the outcome of each body that was started since the last call.
  virtual std::vector<Completion> finish() = 0;

  // How many bodies fell back to the host, by the feature that the device lacked.
  virtual std::map<std::string, int> host_runs() const = 0;
};

// Null for a backend that works in the host's memory.
inline Device* as_device(Backend& backend) {
  return dynamic_cast<Device*>(&backend);
}

}  // namespace nanhunt
