#include "reference/evaluation.h"

#include <cfloat>
#include <cstring>

namespace nanhunt::reference {

double Evaluation::flushed(double value, DType dtype) const {
  const bool wide = dtype == DType::Float64 || dtype == DType::Complex128;
  const bool denormal = std::fabs(value) < (wide ? DBL_MIN : FLT_MIN);
  return flush_denormals && denormal ? std::copysign(0.0, value) : value;
}

std::complex<double> Evaluation::flushed(std::complex<double> value, DType dtype) const {
  return {flushed(value.real(), dtype), flushed(value.imag(), dtype)};
}

void copy_element(const Tensor& from, int64_t from_position, const Tensor& to,
                  int64_t to_position) {
  const int64_t bytes = info(from.dtype).bytes;
  std::memcpy(to.memory.get() + to.layout.locate(to_position) * bytes,
              from.memory.get() + from.layout.locate(from_position) * bytes, bytes);
}

int64_t ravel(const Shape& index, const Shape& shape) {
  int64_t position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    position = position * shape[axis] + index[axis];
  }
  return position;
}

}  // namespace nanhunt::reference
