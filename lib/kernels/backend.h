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

// A primitive failed where the framework's kernel would have raised.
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

  // Counts NaN and Inf. It has nothing to do with the primitive `scan`.
  virtual Counts scan(const Tensor& tensor) = 0;

  // The node at `slot` alone. The result may have any layout and share memory with an argument.
  // Throws KernelFault.
  virtual Tensor evaluate(const Body& body, int slot, std::span<const Tensor> args) = 0;

  // Runs the whole body, writes each output to its destination, and gives its counts. Destinations
  // must not overlap operands. With no destinations, only the nodes that can raise are run. On the
  // host, a destination with null memory and zero strides is counted but not stored. Throws
  // KernelFault. A backend may cache a plan under `body.id()`.
  virtual std::vector<Counts> run(const Body& body, std::span<const Tensor> operands,
                                  std::span<const Tensor> destinations) = 0;

  // Makes no copy if the tensor has that type already.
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
