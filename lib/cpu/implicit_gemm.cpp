// Implicit GEMM: multiplies by a convolution's unfolded input without making it, by looking up each
// element in the input itself.
//
// im2col_gemm.cpp could do the same job, but replaying the ResNet-18 step of bench/replay_models.py
// on one thread then takes 1.8 times the CPU time with AVX-512, and 1.1 times with AVX2.
#include <cmath>

#include "cpu/unfolded.h"

namespace nanhunt::cpu {
namespace {

// The kernel's sums fill 12 of the 16 vector registers of AVX2, or 24 of the 32 of AVX-512.
constexpr int64_t kColumns = 6;
// With these, the kernel's part of `right` fits in the L1 cache, and the other operands in L2.
constexpr int64_t kDepthTile = 192;
constexpr int64_t kRowTile = 64;

struct Positions {
  std::vector<int64_t> rows;
  std::vector<int64_t> columns;

  void list(const UnfoldedPart& matrix) {
    matrix.rows.list_positions(rows);
    matrix.columns.list_positions(columns);
  }
};

// The kernel always computes a whole block, so short lists are padded. The extra results are
// dropped.
void repeat_last(std::vector<int64_t>& positions, int64_t unit) {
  positions.resize(divide_up(std::ssize(positions), unit) * unit, positions.back());
}

constexpr int64_t kQuad = 4;

// Whether four consecutive positions start there.
bool starts_quad(const std::vector<int64_t>& positions, int64_t first) {
  const int64_t* at = &positions[first];
  return first + kQuad <= std::ssize(positions) && at[1] == at[0] + 1 && at[2] == at[0] + 2 &&
         at[3] == at[0] + 3;
}

// Element j at from(i) goes to element i at to(j).
template <typename T>
void transpose_quads(const auto& from, const auto& to) {
  using Quad [[gnu::vector_size(kQuad * sizeof(T)), gnu::aligned(sizeof(T))]] = T;
  Quad pairs[kQuad];
  for (int i = 0; i < kQuad; i += 2) {
    const Quad& even = *reinterpret_cast<const Quad*>(from(i));
    const Quad& odd = *reinterpret_cast<const Quad*>(from(i + 1));
    pairs[i] = __builtin_shufflevector(even, odd, 0, 4, 1, 5);
    pairs[i + 1] = __builtin_shufflevector(even, odd, 2, 6, 3, 7);
  }
  const Quad quads[kQuad] = {__builtin_shufflevector(pairs[0], pairs[2], 0, 1, 4, 5),
                             __builtin_shufflevector(pairs[0], pairs[2], 2, 3, 6, 7),
                             __builtin_shufflevector(pairs[1], pairs[3], 0, 1, 4, 5),
                             __builtin_shufflevector(pairs[1], pairs[3], 2, 3, 6, 7)};
  for (int j = 0; j < kQuad; ++j) {
    *reinterpret_cast<Quad*>(to(j)) = quads[j];
  }
}

template <typename T, size_t kVectorBytes, int64_t kVectors>
class ImplicitGemm {
 public:
  static void run(const UnfoldedPart& left, const UnfoldedPart& right, const UnfoldedPart& result) {
    thread_local Positions of_left;
    thread_local Positions of_right;
    thread_local Positions of_result;
    right.columns.list_positions(of_right.columns);
    repeat_last(of_right.columns, kColumns);
    const int64_t width = std::ssize(of_right.columns);
    T* panels = reinterpret_cast<T*>(thread_scratch((kDepthTile + width) * kRowTile * sizeof(T)));
    T* sums = panels + kDepthTile * kRowTile;
    result.columns.list_positions(of_result.columns);

    const Tiling rows(result.rows.size(), kRowTile, kPanelRows);
    const Tiling depths(left.columns.size(), kDepthTile);
    for (int64_t row = 0; row < rows.count(); ++row) {
      for (int64_t depth = 0; depth < depths.count(); ++depth) {
        of_left.list(left.part(rows[row], depths[depth]));
        repeat_last(of_left.rows, kPanelRows);
        pack(reinterpret_cast<const T*>(left.buffer), of_left, panels);
        right.rows.part(depths[depth]).list_positions(of_right.rows);
        multiply_panels(panels, rows[row].length, reinterpret_cast<const T*>(right.buffer),
                        of_right, sums, depth > 0);
        if (is_all_nan(sums, rows[row].length, width)) {
          break;
        }
      }
      result.rows.part(rows[row]).list_positions(of_result.rows);
      unpack(sums, of_result, reinterpret_cast<T*>(result.buffer));
    }
  }

 private:
  using Vector [[gnu::vector_size(kVectorBytes), gnu::may_alias]] = T;
  static constexpr int64_t kPanelRows = kVectors * kVectorBytes / sizeof(T);
  static_assert(kRowTile % kPanelRows == 0);

  // A sum that is NaN stays NaN, so the remaining terms can be skipped. That is common in a failed
  // step.
  static bool is_all_nan(const T* sums, int64_t height, int64_t width) {
    for (int64_t column = 0; column < width; ++column, sums += kRowTile) {
      if (!std::all_of(sums, sums + height, [](T sum) { return std::isnan(sum); })) {
        return false;
      }
    }
    return true;
  }

  // A panel holds kPanelRows rows of `left`, column by column.
  static void pack(const T* left, const Positions& at, T* panels) {
    const int64_t depth = std::ssize(at.columns);
    for (int64_t first = 0; first < std::ssize(at.rows); first += kPanelRows) {
      T* panel = panels + first * depth;
      const int64_t* rows = &at.rows[first];
      for (int64_t k = 0; k < depth;) {
        if (starts_quad(at.columns, k)) {
          for (int64_t row = 0; row < kPanelRows; row += kQuad) {
            transpose_quads<T>([&](int i) { return left + rows[row + i] + at.columns[k]; },
                               [&](int i) { return panel + (k + i) * kPanelRows + row; });
          }
          k += kQuad;
        } else {
          for (int64_t row = 0; row < kPanelRows; ++row) {
            panel[k * kPanelRows + row] = left[rows[row] + at.columns[k]];
          }
          ++k;
        }
      }
    }
  }

  // `sums` holds kRowTile rows, column by column.
  static void multiply_panels(const T* panels, int64_t height, const T* right, const Positions& at,
                              T* sums, bool accumulate) {
    for (size_t column = 0; column < at.columns.size(); column += kColumns) {
      for (int64_t row = 0; row < height; row += kPanelRows) {
        kernel(reinterpret_cast<const Vector*>(panels + row * at.rows.size()), right, at.rows,
               &at.columns[column], sums + column * kRowTile + row, accumulate);
      }
    }
  }

  static void kernel(const Vector* panel, const T* right, const std::vector<int64_t>& rows,
                     const int64_t* columns, T* sums, bool accumulate) {
    Vector totals[kColumns][kVectors] = {};
    const T* starts[kColumns];
    for (int64_t column = 0; column < kColumns; ++column) {
      starts[column] = right + columns[column];
    }
    for (const int64_t row : rows) {
#pragma GCC unroll 6
      for (int64_t column = 0; column < kColumns; ++column) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < kVectors; ++i) {
          totals[column][i] += panel[i] * starts[column][row];
        }
      }
      panel += kVectors;
    }
#pragma GCC unroll 6
    for (int64_t column = 0; column < kColumns; ++column) {
      auto* target = reinterpret_cast<Vector*>(sums + column * kRowTile);
#pragma GCC unroll 4
      for (int64_t i = 0; i < kVectors; ++i) {
        target[i] = accumulate ? target[i] + totals[column][i] : totals[column][i];
      }
    }
  }

  static void unpack(const T* __restrict sums, const Positions& at, T* __restrict result) {
    const int64_t height = std::ssize(at.rows);
    const int64_t width = std::ssize(at.columns);
    for (int64_t first = 0; first < height; first += kQuad) {
      const int64_t last = std::min(first + kQuad, height);
      for (int64_t column = 0; column < width;) {
        if (last == first + kQuad && starts_quad(at.columns, column)) {
          transpose_quads<T>(
              [&](int i) { return sums + (column + i) * kRowTile + first; },
              [&](int i) { return result + at.rows[first + i] + at.columns[column]; });
          column += kQuad;
        } else {
          for (int64_t row = first; row < last; ++row) {
            result[at.rows[row] + at.columns[column]] = sums[column * kRowTile + row];
          }
          ++column;
        }
      }
    }
  }
};

template <size_t kVectorBytes, int64_t kVectors = 2>
void multiply_with_vectors(const UnfoldedPart& left, const UnfoldedPart& right,
                           const UnfoldedPart& result) {
  if (result.dtype == DType::Float32) {
    ImplicitGemm<float, kVectorBytes, kVectors>::run(left, right, result);
  } else {
    ImplicitGemm<double, kVectorBytes, kVectors>::run(left, right, result);
  }
}

#if defined(__x86_64__) && !defined(NANHUNT_PORTABLE)
[[gnu::flatten, gnu::target("avx512f,fma")]] void multiply_with_avx512(const UnfoldedPart& left,
                                                                       const UnfoldedPart& right,
                                                                       const UnfoldedPart& result) {
  if (result.rows.size() > kRowTile / 2) {
    multiply_with_vectors<64, 4>(left, right, result);
  } else {
    multiply_with_vectors<64>(left, right, result);
  }
}

[[gnu::flatten, gnu::target("avx2,fma")]] void multiply_with_avx2(const UnfoldedPart& left,
                                                                  const UnfoldedPart& right,
                                                                  const UnfoldedPart& result) {
  multiply_with_vectors<32>(left, right, result);
}
#endif

}  // namespace

void multiply_implicit(const UnfoldedPart& left, const UnfoldedPart& right,
                       const UnfoldedPart& result) {
#if defined(__x86_64__) && !defined(NANHUNT_PORTABLE)
  if (__builtin_cpu_supports("avx512f")) {
    return multiply_with_avx512(left, right, result);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return multiply_with_avx2(left, right, result);
  }
#endif
  multiply_with_vectors<16>(left, right, result);
}

}  // namespace nanhunt::cpu
