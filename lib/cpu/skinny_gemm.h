#pragma once

#include "cpu/blas.h"

namespace nanhunt::cpu {

// As `multiply`, for float32 or float64, where `left` has only a row or two, or a column or two.
// The result has packed rows. So has `right`, or else it has packed columns and `left` packed rows.
void multiply_skinny(const Matrix& left, const Matrix& right, const Matrix& result,
                     bool accumulate);

}  // namespace nanhunt::cpu
