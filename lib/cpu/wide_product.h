// Large float32 products with AVX-512. BLAS stops to pack both operands and to clear the result.
// This packs less, and fetches what it needs next while it multiplies.
#pragma once

#include "cpu/blas.h"

namespace nanhunt::cpu {

inline constexpr int64_t kWidePanel = 64;
// That many packed columns stay in the second-level cache.
inline constexpr int64_t kWidestTile = 512;

// Whether the processor and the whole product suit `multiply_wide`.
bool suits_wide_product(DType dtype, int64_t rows, int64_t columns, int64_t depth);

// As `multiply`, for a result with packed rows, of at most kWidestTile columns. The order of an
// element's sum depends on the depth alone.
void multiply_wide(const Matrix& left, const Matrix& right, const Matrix& result);

}  // namespace nanhunt::cpu
