#pragma once

#include "cpu/blas.h"

namespace nanhunt::cpu {

// As `multiply`, for float32 or float64, where `left` has only one or two rows or columns. The
// result must have packed rows. `right` must have packed rows too, or else packed columns while
// `left` has packed rows.
void multiply_skinny(const Matrix& left, const Matrix& right, const Matrix& result,
                     bool accumulate);

}  // namespace nanhunt::cpu
