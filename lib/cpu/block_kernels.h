// The innermost loops: each applies one functor to packed blocks of elements.
#pragma once

#include <complex>

#include "graph/body.h"
#include "kernels/portable.h"

namespace nanhunt::cpu {

// The result overlaps no argument. Arguments that the kernel does not take are ignored.
using BlockKernel = void (*)(void* result, const void* first, const void* second, const void* third,
                             int64_t count);
// Combines each of `rows` packed rows into one element, in an order that only `length` decides.
using RowKernel = void (*)(void* result, const void* elements, int64_t rows, int64_t length);
// Combines each packed row into the row of `buffer` at its position; skips kNoIndex.
using ScatterKernel = void (*)(void* buffer, const int64_t* positions, const void* elements,
                               int64_t rows, int64_t length);

// Calls visit(std::type_identity<T>{}) with the C++ type of compute_type(dtype).
template <typename Visit>
decltype(auto) visit_compute_type(DType dtype, Visit&& visit) {
  switch (compute_type(dtype)) {
    case DType::Float32:
      return visit(std::type_identity<float>{});
    case DType::Float64:
      return visit(std::type_identity<double>{});
    case DType::Complex64:
      return visit(std::type_identity<std::complex<float>>{});
    case DType::Complex128:
      return visit(std::type_identity<std::complex<double>>{});
    case DType::Int64:
      return visit(std::type_identity<int64_t>{});
    case DType::UInt64:
      return visit(std::type_identity<uint64_t>{});
    default:
      return visit(std::type_identity<Flag>{});
  }
}

// These take and give compute types. `dtype` is that of the arguments before widening.
BlockKernel functor_kernel(const Node& node, DType dtype);
BlockKernel flush_kernel(DType dtype);
BlockKernel combine_kernel(Combine combine, bool ignore_nan, DType dtype);
RowKernel row_kernel(Combine combine, bool ignore_nan, DType dtype);
ScatterKernel scatter_kernel(Combine combine, bool ignore_nan, DType dtype);

// From `dtype` to its compute type.
BlockKernel widen_kernel(DType dtype);
// From a compute type to any type.
BlockKernel convert_kernel(DType from, DType to, bool saturate);
// On elements as they are stored.
BlockKernel select_kernel(DType dtype);

}  // namespace nanhunt::cpu
