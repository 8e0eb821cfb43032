// Large float32 products with AVX-512. It is faster than OpenBLAS because it packs less, does not
// clear the result first, and prefetches the next block while it multiplies.
#pragma once

#include "cpu/blas.h"

namespace nanhunt::cpu {

inline constexpr int64_t kPanelColumns = 64;
// This many packed columns fit in the L2 cache.
inline constexpr int64_t kMostAvx512Columns = 512;

// Whether the processor and the whole product suit `multiply_avx512`.
bool suits_avx512_gemm(DType dtype, int64_t rows, int64_t columns, int64_t depth);

// As `multiply`, for a result with packed rows, of at most kMostAvx512Columns columns. The order of
// an element's sum depends on the depth alone.
void multiply_avx512(const Matrix& left, const Matrix& right, const Matrix& result);

}  // namespace nanhunt::cpu
