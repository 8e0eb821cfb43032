// Adding stages to a plan that copy, convert or pad a tensor.
#pragma once

#include "cpu/plan.h"

namespace nanhunt::cpu {

// Broadcasts and converts as needed.
void copy(Plan& plan, const TensorRef& from, const TensorRef& to);
TensorRef zeros(Plan& plan, DType dtype, const Shape& shape);
// The same values in that type. Keeps the order of the axes in memory, and what is broadcast.
TensorRef converted(Plan& plan, const TensorRef& ref, DType dtype);
// The same values in that type, row-major.
TensorRef packed(Plan& plan, const TensorRef& ref, DType dtype);
// Writes `from` into `to` after `low` elements on each axis, and the scalar all around it.
void pad_into(Plan& plan, const TensorRef& from, const TensorRef& scalar, const Shape& low,
              const TensorRef& to);

}  // namespace nanhunt::cpu
