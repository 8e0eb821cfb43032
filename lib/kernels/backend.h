// What the executor needs from a device.
#pragma once

#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "graph/body.h"
#include "tensor/counts.h"
#include "tensor/tensor.h"

namespace nanhunt {

// A primitive stopped, as the framework's kernel would have by raising.
class KernelFault : public std::runtime_error {
 public:
  enum class Kind : uint8_t { BadIndex, FailedCheck, ChangedSize };

  KernelFault(Kind why, const std::string& message) : std::runtime_error(message), kind(why) {}

  Kind kind;
};

// Arguments may have any layout, and are never written. Results do not depend on the layouts, on
// the number of threads, or on whether a body is run whole or node by node.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;

  // Row-major, with undefined contents. The memory may outlive the backend.
  virtual Tensor allocate(DType dtype, const Shape& shape) = 0;

  // The two have the same type and shape, and do not overlap.
  virtual void copy(const Tensor& from, const Tensor& to) = 0;

  virtual Counts scan(const Tensor& tensor) = 0;

  // The node at `slot` alone. The result may have any layout and share memory with an argument.
  // Throws KernelFault.
  virtual Tensor evaluate(const Body& body, int slot, std::span<const Tensor> args) = 0;

  // The whole body: writes each output to its destination, which overlaps no operand, and scans
  // it. With no destinations it only runs the checks. On the host, one with no memory and zero
  // strides is only scanned. Throws KernelFault. A backend may keep a plan under `body.id()`.
  virtual std::vector<Counts> run(const Body& body, std::span<const Tensor> operands,
                                  std::span<const Tensor> destinations) = 0;

  // The tensor itself if it has that type.
  Tensor convert(const Tensor& tensor, DType dtype) {
    if (tensor.dtype == dtype) {
      return tensor;
    }
    Body conversion({tensor.type()});
    const int slot = conversion.add({.primitive = Primitive::Convert, .args = {0}, .dtype = dtype});
    return evaluate(conversion, slot, std::span(&tensor, 1));
  }
};

}  // namespace nanhunt
