// A value that has not been computed yet: element primitives applied to views of stored tensors.
#pragma once

#include <optional>
#include <span>

#include "cuda/kernels.h"

namespace nanhunt::cuda {

class Formula {
 public:
  Formula() = default;
  // The tensor is on the device.
  explicit Formula(const Tensor& tensor);
  // The scalar is on the host.
  static Formula constant(const Tensor& scalar, const Shape& shape);
  // The buffer position of each element of the layout, as int64.
  static Formula positions(const Layout& layout);
  // Joins arguments of one shape in a step that takes them. It may be too large to run.
  static Formula of(Step step, DType dtype, std::span<const Formula> args);

  const TensorType& type() const { return type_; }
  DType dtype() const { return type_.dtype; }
  const Shape& shape() const { return type_.shape; }
  int64_t size() const { return element_count(type_.shape); }

  int step_count() const { return static_cast<int>(steps_.size()); }
  // Whether a Program has room for it, and for the few steps that a kernel's caller may add.
  bool fits() const;
  // The tensor, if there is nothing to compute.
  std::optional<Tensor> tensor() const;
  // The formula of which this is only a widening.
  std::optional<Formula> before_widening() const;

  // In its compute type.
  Formula widened() const;
  // From a compute type.
  Formula converted(DType target, bool flush_denormals, bool saturate = false) const;
  // The same bits as another type, with zeros above them if it is wider.
  Formula reinterpreted(DType target) const;

  Formula broadcast_to(const Shape& shape) const;
  Formula reordered(const Shape& order) const;
  // As the `view` primitive. Empty if no strides can express it.
  std::optional<Formula> viewed(const Layout& view) const;

  // Throws Unsupported.
  Program program() const;

 private:
  // Each gives the number of its argument, which is added unless it is there already.
  uint8_t add_step(const Step& step);
  uint8_t add_source(const Tensor& source);
  uint8_t add_all(const Formula& other);
  Formula followed_by(Step step, DType dtype) const;

  TensorType type_;
  // Arguments number earlier steps, and the last step is the value.
  std::vector<Step> steps_;
  // All have the formula's shape. Those that only give positions have no memory.
  std::vector<Tensor> sources_;
};

// The bits of a scalar on the host.
Word bits_of(const Tensor& scalar);

}  // namespace nanhunt::cuda
