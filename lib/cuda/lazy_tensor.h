// A tensor that has not been computed yet: element primitives applied to views of stored tensors.
// It becomes a Program, and so one kernel launch, when its elements are needed in memory.
#pragma once

#include <optional>
#include <span>

#include "cuda/kernels.h"

namespace nanhunt::cuda {

class LazyTensor {
 public:
  LazyTensor() = default;
  // The tensor is on the device.
  explicit LazyTensor(const Tensor& tensor);
  // The scalar is on the host.
  static LazyTensor constant(const Tensor& scalar, const Shape& shape);
  // The buffer position of each element of the layout, as int64.
  static LazyTensor positions(const Layout& layout);
  // Applies the instruction to arguments of one shape. The result may be too large to run; see
  // fits().
  static LazyTensor of(Instruction instruction, DType dtype, std::span<const LazyTensor> args);

  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  int64_t size() const { return element_count(type_.shape); }

  int instruction_count() const { return static_cast<int>(instructions_.size()); }
  // Whether a Program has room for it, and for the few instructions that a caller may append.
  bool fits() const;
  // The tensor, if there is nothing to compute.
  std::optional<Tensor> tensor() const;
  // If the last instruction only widens, the tensor before that.
  std::optional<LazyTensor> before_widening() const;

  // In its compute type.
  LazyTensor widened() const;
  // From a compute type.
  LazyTensor converted(DType target, bool flush_denormals, bool saturate = false) const;
  // The same bits as another type, with zeros above them if it is wider.
  LazyTensor reinterpreted(DType target) const;

  LazyTensor broadcast_to(const Shape& shape) const;
  LazyTensor permuted_axes(const Shape& order) const;
  // As the `view` primitive. Empty if no strides can express it.
  std::optional<LazyTensor> viewed(const Layout& view) const;

  // Throws Unsupported.
  Program program() const;

 private:
  // Each gives the index of its argument, which is added unless it is there already.
  uint8_t add_instruction(const Instruction& instruction);
  uint8_t add_source(const Tensor& source);
  uint8_t add_all(const LazyTensor& other);
  LazyTensor followed_by(Instruction instruction, DType dtype) const;

  TensorType type_;
  // Arguments are indexes of earlier instructions. The last one gives the value.
  std::vector<Instruction> instructions_;
  // All have this tensor's shape. Those that only give positions have no memory.
  std::vector<Tensor> sources_;
};

// The bits of a scalar on the host.
Word bits_of(const Tensor& scalar);

}  // namespace nanhunt::cuda
