// Large float32 products with AVX-512. BLAS stops to pack both operands and to clear the result.
// This packs less, and fetches what it needs next while it multiplies.
#pragma once

#include "cpu/blas.h"

namespace nanhunt::cpu {

inline constexpr int64_t kPanelColumns = 64;
// That many packed columns stay in the second-level cache.
inline constexpr int64_t kMostAvx512Columns = 512;

// Whether the processor and the whole product suit `multiply_avx512`.
bool suits_avx512_gemm(DType dtype, int64_t rows, int64_t columns, int64_t depth);

// As `multiply`, for a result with packed rows, of at most kMostAvx512Columns columns. The order of
// an element's sum depends on the depth alone.
void multiply_avx512(const Matrix& left, const Matrix& right, const Matrix& result);

}  // namespace nanhunt::cpu
