#include "cpu/avx512_gemm.h"

#if defined(__x86_64__) && !defined(NANHUNT_PORTABLE)
#include <immintrin.h>

#include <array>

#include "cpu/tiling.h"

#define NANHUNT_AVX512 __attribute__((target("avx512f")))

// NOLINTBEGIN(portability-simd-intrinsics)
namespace nanhunt::cpu {
namespace {

constexpr int64_t kVectorFloats = 16;
constexpr int64_t kPanelVectors = kPanelColumns / kVectorFloats;
// The kernel's sums fill 24 of the 32 registers.
constexpr int64_t kKernelRows = 6;
constexpr int64_t kBlockRows = 8 * kKernelRows;
constexpr int64_t kBlockDepth = 256;
constexpr int64_t kTermsPerPrefetch = 4;
constexpr int64_t kPrefetches = kBlockDepth / kTermsPerPrefetch;

// Unlike __m512 it aliases nothing, so an array of them stays in registers.
using Vector512 [[gnu::vector_size(64)]] = float;

float* floats_of(const Matrix& matrix) {
  return reinterpret_cast<float*>(matrix.data);
}

__mmask16 first_lanes(int64_t count) {
  return static_cast<__mmask16>((1U << std::clamp<int64_t>(count, 0, kVectorFloats)) - 1);
}

// The cache lines of a matrix, one after another.
class CacheLines {
 public:
  explicit CacheLines(const Matrix& matrix)
      : stored_(matrix.column_stride == 1 ? matrix : matrix.transposed()) {}

  int64_t count() const { return stored_.rows * (divide_up(stored_.columns, kVectorFloats) + 1); }

  // At the end it keeps giving the last line.
  const float* next() {
    const float* line =
        floats_of(stored_) + row_ * stored_.row_stride + std::min(column_, stored_.columns - 1);
    if (column_ < stored_.columns) {
      column_ += kVectorFloats;
    } else if (row_ + 1 < stored_.rows) {
      ++row_;
      column_ = 0;
    }
    return line;
  }

 private:
  Matrix stored_;
  int64_t row_ = 0;
  int64_t column_ = 0;
};

// Swaps the off-diagonal squares of each size in turn.
NANHUNT_AVX512 void transpose_square(Vector512 (&rows)[kVectorFloats]) {
  const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
#pragma GCC unroll 4
  for (int side = kVectorFloats / 2; side > 0; side /= 2) {
    const __mmask16 is_right = _mm512_test_epi32_mask(lanes, _mm512_set1_epi32(side));
    const __m512i upper =
        _mm512_mask_add_epi32(lanes, is_right, lanes, _mm512_set1_epi32(kVectorFloats - side));
    const __m512i lower = _mm512_add_epi32(upper, _mm512_set1_epi32(side));
#pragma GCC unroll 16
    for (int row = 0; row < kVectorFloats; ++row) {
      if ((row & side) == 0) {
        const Vector512 first = rows[row];
        rows[row] = _mm512_permutex2var_ps(first, upper, rows[row + side]);
        rows[row + side] = _mm512_permutex2var_ps(first, lower, rows[row + side]);
      }
    }
  }
}

// Each panel holds `width` columns, row by row. Those beyond the matrix are 0.
NANHUNT_AVX512 void pack_panels(const Matrix& matrix, int64_t width, float* panels) {
  const int64_t columns = divide_up(matrix.columns, width) * width;
  const float* source = floats_of(matrix);
  if (matrix.column_stride == 1) {
    for (int64_t row = 0; row < matrix.rows; ++row, source += matrix.row_stride) {
      for (int64_t first = 0; first < columns; first += width) {
        float* target = panels + first * matrix.rows + row * width;
        for (int64_t i = 0; i < width; i += kVectorFloats) {
          const int64_t left = matrix.columns - first - i;
          const float* at = left > 0 ? source + first + i : source;
          _mm512_store_ps(target + i, _mm512_maskz_loadu_ps(first_lanes(left), at));
        }
      }
    }
    return;
  }
  for (int64_t column = 0; column < columns; column += kVectorFloats) {
    float* target = panels + column / width * width * matrix.rows + column % width;
    for (int64_t row = 0; row < matrix.rows; row += kVectorFloats) {
      const __mmask16 valid = first_lanes(matrix.rows - row);
      Vector512 square[kVectorFloats];
#pragma GCC unroll 16
      for (int64_t i = 0; i < kVectorFloats; ++i) {
        square[i] =
            column + i < matrix.columns
                ? _mm512_maskz_loadu_ps(valid, source + (column + i) * matrix.column_stride + row)
                : _mm512_setzero_ps();
      }
      transpose_square(square);
#pragma GCC unroll 16
      for (int64_t i = 0; i < kVectorFloats; ++i) {
        if (row + i < matrix.rows) {
          _mm512_store_ps(target + (row + i) * width, square[i]);
        }
      }
    }
  }
}

// Up to kKernelRows packed rows of `left`, times one panel.
[[gnu::noinline]] NANHUNT_AVX512 void multiply_panel(const Matrix& left, const float* panel,
                                                     const Matrix& result, bool accumulate,
                                                     const float* const* wanted_next) {
  Vector512 sums[kKernelRows][kPanelVectors] = {};
  const float* rows[kKernelRows];
#pragma GCC unroll 6
  for (int64_t row = 0; row < kKernelRows; ++row) {
    rows[row] = floats_of(left) + std::min(row, left.rows - 1) * left.row_stride;
  }
  for (int64_t k = 0; k < left.columns; ++k) {
    if (k % kTermsPerPrefetch == 0) {
      __builtin_prefetch(*wanted_next++, 0, 2);
    }
#pragma GCC unroll 6
    for (int64_t row = 0; row < kKernelRows; ++row) {
      const Vector512 factor = _mm512_set1_ps(rows[row][k]);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kPanelVectors; ++i) {
        const Vector512 term = _mm512_load_ps(panel + k * kPanelColumns + i * kVectorFloats);
        sums[row][i] = _mm512_fmadd_ps(factor, term, sums[row][i]);
      }
    }
  }
  __mmask16 valid[kPanelVectors];
#pragma GCC unroll 4
  for (int64_t i = 0; i < kPanelVectors; ++i) {
    valid[i] = first_lanes(result.columns - i * kVectorFloats);
  }
  const Matrix target = result;
#pragma GCC unroll 6
  for (int64_t row = 0; row < kKernelRows; ++row) {
    if (row < target.rows) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kPanelVectors; ++i) {
        float* at = floats_of(target) + row * target.row_stride + i * kVectorFloats;
        const Vector512 sum = sums[row][i];
        _mm512_mask_storeu_ps(at, valid[i],
                              accumulate ? _mm512_maskz_loadu_ps(valid[i], at) + sum : sum);
      }
    }
  }
}

Matrix clipped_part(const Matrix& matrix, int64_t row, int64_t height, int64_t column,
                    int64_t width) {
  Matrix part = matrix;
  part.data += (row * matrix.row_stride + column * matrix.column_stride) * int64_t{sizeof(float)};
  part.rows = std::min(height, matrix.rows - row);
  part.columns = std::min(width, matrix.columns - column);
  return part;
}

// Up to kBlockRows rows of `left`, times all panels.
NANHUNT_AVX512 void multiply_block(const Matrix& left, const float* panels, const Matrix& result,
                                   bool accumulate, CacheLines next_block) {
  const int64_t calls =
      divide_up(result.rows, kKernelRows) * divide_up(result.columns, kPanelColumns);
  const int64_t slots = divide_up(left.columns, kTermsPerPrefetch);
  const int64_t share = divide_up(next_block.count(), calls);
  std::array<const float*, kPrefetches> wanted;
  wanted.fill(panels);
  for (int64_t row = 0; row < result.rows; row += kKernelRows) {
    const Matrix rows = clipped_part(left, row, kKernelRows, 0, kBlockDepth);
    for (int64_t column = 0; column < result.columns; column += kPanelColumns) {
      const Matrix sums = clipped_part(result, row, kKernelRows, column, kPanelColumns);
      int64_t slot = 0;
      for (int64_t i = 0; i < sums.rows; ++i) {
        for (int64_t j = 0; j < sums.columns; j += kVectorFloats) {
          wanted[slot++] = floats_of(sums) + i * sums.row_stride + j;
        }
      }
      for (const int64_t end = std::min(slot + share, slots); slot < end; ++slot) {
        wanted[slot] = next_block.next();
      }
      multiply_panel(rows, panels + column * left.columns, sums, accumulate, wanted.data());
    }
  }
}

}  // namespace

bool suits_avx512_gemm(DType dtype, int64_t rows, int64_t columns, int64_t depth) {
  return dtype == DType::Float32 && std::min({rows, columns, depth}) >= kPanelColumns &&
         __builtin_cpu_supports("avx512f");
}

void multiply_avx512(const Matrix& left, const Matrix& right, const Matrix& result) {
  std::byte* block_copy =
      thread_scratch((kBlockRows + kMostAvx512Columns) * kBlockDepth * sizeof(float));
  float* panels = reinterpret_cast<float*>(block_copy) + kBlockRows * kBlockDepth;
  for (int64_t first = 0; first < left.columns; first += kBlockDepth) {
    pack_panels(clipped_part(right, first, kBlockDepth, 0, right.columns), kPanelColumns, panels);
    for (int64_t row = 0; row < left.rows; row += kBlockRows) {
      Matrix block = clipped_part(left, row, kBlockRows, first, kBlockDepth);
      if (block.column_stride != 1) {
        const int64_t width = divide_up(block.columns, kVectorFloats) * kVectorFloats;
        pack_panels(block, width, reinterpret_cast<float*>(block_copy));
        block = {block_copy, block.dtype, block.rows, block.columns, width, 1};
      }
      const bool is_last = row + kBlockRows >= left.rows;
      const int64_t next_first =
          is_last && first + kBlockDepth < left.columns ? first + kBlockDepth : first;
      multiply_block(block, panels, clipped_part(result, row, kBlockRows, 0, result.columns),
                     first > 0,
                     CacheLines(clipped_part(left, is_last ? 0 : row + kBlockRows, kBlockRows,
                                             next_first, kBlockDepth)));
    }
  }
}

}  // namespace nanhunt::cpu
// NOLINTEND(portability-simd-intrinsics)

#undef NANHUNT_AVX512

#else

namespace nanhunt::cpu {

bool suits_avx512_gemm(DType /*dtype*/, int64_t /*rows*/, int64_t /*columns*/, int64_t /*depth*/) {
  return false;
}

void multiply_avx512(const Matrix& left, const Matrix& right, const Matrix& result) {
  multiply(left, right, result);
}

}  // namespace nanhunt::cpu

#endif
