#include <algorithm>
#include <array>

#include "cpu/block_loops.h"
#include "cpu/strided.h"
#include "kernels/attributes.h"
#include "kernels/functor_table.h"

namespace nanhunt::cpu {
namespace {

// Independent running totals fill vector registers, and keep the rounding error of a sum small.
constexpr int64_t kLanes = 32;

template <typename Functor, typename T>
void combine_lanes(T* __restrict totals, const T* __restrict values, int64_t count) {
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; ++i) {
    totals[i] = Functor{}(totals[i], values[i]);
  }
}

template <typename Functor, typename T>
T combine_row(const T* row, int64_t length) {
  std::array<T, kLanes> totals;
  if (length >= kLanes) {
    std::copy_n(row, kLanes, totals.begin());
    int64_t done = kLanes;
    for (; done + kLanes <= length; done += kLanes) {
      combine_lanes<Functor>(totals.data(), row + done, kLanes);
    }
    combine_lanes<Functor>(totals.data(), row + done, length - done);
    combine_lanes<Functor>(totals.data(), totals.data() + kLanes / 2, kLanes / 2);
    combine_lanes<Functor>(totals.data(), totals.data() + kLanes / 4, kLanes / 4);
    combine_lanes<Functor>(totals.data(), totals.data() + kLanes / 8, kLanes / 8);
    row = totals.data();
    length = kLanes / 8;
  }
  T total = row[0];
  for (int64_t i = 1; i < length; ++i) {
    total = Functor{}(total, row[i]);
  }
  return total;
}

template <typename Functor, typename T>
void combine_rows(void* result, const void* elements, int64_t rows, int64_t length) {
  for (int64_t row = 0; row < rows; ++row) {
    static_cast<T*>(result)[row] =
        combine_row<Functor>(static_cast<const T*>(elements) + row * length, length);
  }
}

template <typename Functor, typename T>
NANHUNT_SIMD void combine_vector_rows(void* result, const void* elements, int64_t rows,
                                      int64_t length) {
  combine_rows<Functor, T>(result, elements, rows, length);
}

struct Replace {
  template <typename T>
  T operator()(T /*old*/, T update) const {
    return update;
  }
};

template <typename Functor, typename T>
void scatter_rows(void* buffer, const int64_t* positions, const void* elements, int64_t rows,
                  int64_t length) {
  for (int64_t row = 0; row < rows; ++row) {
    if (positions[row] != kNoIndex) {
      combine_lanes<Functor>(static_cast<T*>(buffer) + positions[row],
                             static_cast<const T*>(elements) + row * length, length);
    }
  }
}

// Gives choose(functor, type) for a combiner that `reduce` and `scatter` allow on the type.
template <typename Kernel, typename Choose>
Kernel choose_kernel(Combine combine, bool ignore_nan, DType dtype, const Choose& choose) {
  return visit_combiner(combine, ignore_nan, [&]<typename Functor>(Functor functor) {
    return visit_compute_type(dtype, [&]<typename T>(std::type_identity<T> type) -> Kernel {
      if constexpr (kIsBinary<Functor, T> && !std::is_same_v<Functor, functors::LogAddExp>) {
        return choose(functor, type);
      }
      throw std::logic_error("the type rules let an unsupported combine through");
    });
  });
}

}  // namespace

RowKernel row_kernel(Combine combine, bool ignore_nan, DType dtype) {
  const auto choose = []<typename Functor, typename T>(Functor,
                                                       std::type_identity<T>) -> RowKernel {
    if constexpr (std::is_same_v<T, float>) {
      return combine_vector_rows<Functor, T>;
    } else {
      return combine_rows<Functor, T>;
    }
  };
  return choose_kernel<RowKernel>(combine, ignore_nan, dtype, choose);
}

ScatterKernel scatter_kernel(Combine combine, bool ignore_nan, DType dtype) {
  const auto choose = []<typename Functor, typename T>(Functor, std::type_identity<T>) {
    return ScatterKernel{scatter_rows<Functor, T>};
  };
  if (combine == Combine::Set) {
    return visit_width(info(dtype).bytes, [&](auto type) { return choose(Replace{}, type); });
  }
  return choose_kernel<ScatterKernel>(combine, ignore_nan, dtype, choose);
}

}  // namespace nanhunt::cpu
