// One primitive on the reference backend.
#pragma once

#include <complex>
#include <span>

#include "graph/body.h"
#include "kernels/portable.h"
#include "tensor/tensor.h"

namespace nanhunt::reference {

struct Evaluation {
  const Node& node;
  std::span<const Tensor> args;
  Tensor result;  // Row-major, and zero at first.
  bool flush_denormals;

  template <typename Wide>
  Wide read(const Tensor& tensor, int64_t position) const {
    if constexpr (std::integral<Wide>) {
      return static_cast<Wide>(tensor.integer_at(position));
    } else if constexpr (RealNumber<Wide>) {
      return flushed(tensor.at(position), tensor.dtype);
    } else {
      return flushed(tensor.complex_at(position), tensor.dtype);
    }
  }

  // Rounds or wraps the value into the result.
  template <typename Wide>
  void write(int64_t position, Wide value) const {
    if constexpr (std::integral<Wide>) {
      result.set_integer(position, static_cast<int64_t>(value));
    } else {
      result.set(position, flushed(value, result.dtype));
    }
  }

 private:
  double flushed(double value, DType dtype) const;
  std::complex<double> flushed(std::complex<double> value, DType dtype) const;
};

// Calls visit with a zero of the type in which the reference computes `dtype`.
template <typename Visit>
void visit_wide(DType dtype, Visit&& visit) {
  if (is_float(dtype)) {
    visit(0.0);
  } else if (is_complex(dtype)) {
    visit(std::complex<double>());
  } else if (dtype == DType::Bool) {
    visit(Flag{0});
  } else if (dtype == DType::UInt64) {
    visit(uint64_t{0});
  } else {
    visit(int64_t{0});
  }
}

// Copies one element bit for bit.
void copy_element(const Tensor& from, int64_t from_position, const Tensor& to, int64_t to_position);
// The row-major position of the coordinates.
int64_t ravel(const Shape& index, const Shape& shape);

// One for each Family.
void run_source(const Evaluation& eval);
void run_element(const Evaluation& eval);
void run_move(const Evaluation& eval);
void run_axes(const Evaluation& eval);
void run_product(const Evaluation& eval);
void run_matrix(const Evaluation& eval);
void run_sequence(const Evaluation& eval);

}  // namespace nanhunt::reference
