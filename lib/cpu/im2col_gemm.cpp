// The general way to multiply unfolded matrices: copy tiles of them into packed memory (im2col),
// and call BLAS. implicit_gemm.cpp is the faster way for most convolutions.
#include <span>

#include "cpu/skinny_gemm.h"
#include "cpu/unfolded.h"
#include "tensor/simd.h"

namespace nanhunt::cpu {
namespace {

// A copy stays in the second-level cache.
constexpr int64_t kCopiedElements = int64_t{1} << 17;
// With this few rows or terms, as in a depthwise convolution, BLAS's packing costs more than it
// saves.
constexpr int64_t kSkinny = 2;

// Each moves one run between the tensor and a packed tile.
struct Read {
  template <typename T, typename Step>
  static void move(T* __restrict tensor, Step step, T* __restrict tile, int64_t length) {
    if (step == 1) {
      return copy_run(tile, tensor, length);
    }
    for (int64_t i = 0; i < length; ++i) {
      tile[i] = tensor[i * step];
    }
  }
};

struct Write {
  template <typename T, typename Step>
  static void move(T* __restrict tensor, Step step, T* __restrict tile, int64_t length) {
    if (step == 1) {
      return copy_run(tensor, tile, length);
    }
    for (int64_t i = 0; i < length; ++i) {
      tensor[i * step] = tile[i];
    }
  }
};

struct Add {
  template <typename T, typename Step>
  static void move(T* __restrict tensor, Step step, T* __restrict tile, int64_t length) {
    // Runs are short, so chunks of fixed sizes beat the compiler's general vector loop.
    int64_t done = 0;
    const auto add_chunks = [&](auto chunk) {
      for (; done + chunk <= length; done += chunk) {
        for (int64_t i = 0; i < chunk; ++i) {
          tensor[(done + i) * step] += tile[done + i];
        }
        asm("");
      }
    };
    add_chunks(std::integral_constant<int64_t, 8>{});
    add_chunks(std::integral_constant<int64_t, 2>{});
    add_chunks(std::integral_constant<int64_t, 1>{});
  }
};

template <typename Move, typename T>
NANHUNT_SIMD void move_rows(T* tensor, std::span<const int64_t> rows, std::span<const Tile> runs,
                            int64_t step, T* tile) {
  // A stride that is known at compile time lets the loops be vectorised.
  const auto move_with = [&](auto known_step) {
    for (const int64_t row : rows) {
      for (const auto [position, length] : runs) {
        Move::move(tensor + row + position, known_step, tile, length);
        tile += length;
      }
    }
  };
  if (step == 1) {
    move_with(std::integral_constant<int64_t, 1>{});
  } else if (step == 2) {
    move_with(std::integral_constant<int64_t, 2>{});
  } else {
    move_with(step);
  }
}

template <typename Move>
Matrix transfer(const UnfoldedPart& part, std::byte* block) {
  thread_local std::vector<int64_t> rows;
  thread_local std::vector<Tile> runs;
  const auto& [columns, tile] = part.columns;
  part.rows.list_positions(rows);
  runs.clear();
  columns->for_each_run(tile.start, tile.length, [](int64_t position, int64_t length) {
    runs.push_back({position, length});
  });
  const auto move_as = [&]<typename T>(std::type_identity<T>) {
    move_rows<Move>(reinterpret_cast<T*>(part.buffer), rows, runs, part.columns.all->step(),
                    reinterpret_cast<T*>(block));
  };
  if (part.dtype == DType::Float32) {
    move_as(std::type_identity<float>{});
  } else {
    move_as(std::type_identity<double>{});
  }
  return Matrix::packed(block, part.dtype, part.rows.size(), part.columns.size());
}

Matrix read(const UnfoldedPart& part, std::byte* block) {
  return part.is_transposed ? transfer<Read>(part.transposed(), block).transposed()
                            : transfer<Read>(part, block);
}

}  // namespace

void multiply_im2col(const UnfoldedPart& left, const UnfoldedPart& right,
                     const UnfoldedPart& result, bool accumulate) {
  const int64_t height = result.rows.size();
  const int64_t width = result.columns.size();
  const Tiling depths(left.columns.size(), divide_up(kCopiedElements, height + width));
  const int64_t depth = depths.longest();
  const int64_t bytes = info(result.dtype).bytes;
  std::byte* right_copy = thread_scratch((depth * width + height * (depth + width)) * bytes);
  std::byte* left_copy = right_copy + depth * width * bytes;
  const Matrix sums =
      Matrix::packed(left_copy + height * depth * bytes, result.dtype, height, width);
  for (int64_t i = 0; i < depths.count(); ++i) {
    (std::min(height, depth) <= kSkinny ? multiply_skinny : multiply)(
        read(left.part({0, height}, depths[i]), left_copy),
        read(right.part(depths[i], {0, width}), right_copy), sums, i > 0);
  }
  (accumulate ? transfer<Add> : transfer<Write>)(result, sums.data);
}

}  // namespace nanhunt::cpu
