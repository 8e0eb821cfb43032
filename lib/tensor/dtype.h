// Element types.
#pragma once

#include <complex>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "tensor/narrow_float.h"

namespace nanhunt {

enum class DType : uint8_t {
  Float64,
  Float32,
  Float16,
  BFloat16,
  Float8E4M3,
  Float8E5M2,
  Complex64,
  Complex128,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Bool,
};

// Families of types, as bits of a set.
enum TypeSet : uint8_t { kFloats = 1, kComplexes = 2, kIntegers = 4, kBools = 8, kAnyType = 15 };

struct DTypeInfo {
  std::string_view name;
  int64_t bytes;
  TypeSet family;
  // For floats and the parts of complex numbers; 0 otherwise.
  double largest = 0;
  double smallest = 0;  // The smallest positive value, a denormal.
  double epsilon = 0;
};

const DTypeInfo& info(DType dtype);
DType parse_dtype(std::string_view name);

// These do not call info(), so that they are cheap in loops and can run on a GPU.
constexpr bool is_narrow_float(DType dtype) {
  return dtype == DType::Float16 || dtype == DType::BFloat16 || dtype == DType::Float8E4M3 ||
         dtype == DType::Float8E5M2;
}
constexpr bool is_float(DType dtype) {
  return dtype == DType::Float64 || dtype == DType::Float32 || is_narrow_float(dtype);
}
constexpr bool is_complex(DType dtype) {
  return dtype == DType::Complex64 || dtype == DType::Complex128;
}
// Whether the type can hold NaN.
constexpr bool is_inexact(DType dtype) {
  return is_float(dtype) || is_complex(dtype);
}
constexpr bool is_integer(DType dtype) {
  return !is_inexact(dtype) && dtype != DType::Bool;
}
constexpr bool is_signed_integer(DType dtype) {
  return dtype == DType::Int8 || dtype == DType::Int16 || dtype == DType::Int32 ||
         dtype == DType::Int64;
}

// The type in which the backends do arithmetic on `dtype`.
constexpr DType compute_type(DType dtype) {
  if (is_narrow_float(dtype)) {
    return DType::Float32;
  }
  return is_integer(dtype) && dtype != DType::UInt64 ? DType::Int64 : dtype;
}

// `value` as the float type would hold it.
double round_to(DType dtype, double value);

template <typename T>
inline constexpr bool kIsComplex =
    std::is_same_v<T, std::complex<float>> || std::is_same_v<T, std::complex<double>>;

// Calls visit(std::type_identity<T>{}) with the C++ type that stores `dtype`.
template <typename Visit>
decltype(auto) visit_dtype(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::Float64:
      return visit(std::type_identity<double>{});
    case DType::Float32:
      return visit(std::type_identity<float>{});
    case DType::Float16:
      return visit(std::type_identity<Float16>{});
    case DType::BFloat16:
      return visit(std::type_identity<BFloat16>{});
    case DType::Float8E4M3:
      return visit(std::type_identity<Float8E4M3>{});
    case DType::Float8E5M2:
      return visit(std::type_identity<Float8E5M2>{});
    case DType::Complex64:
      return visit(std::type_identity<std::complex<float>>{});
    case DType::Complex128:
      return visit(std::type_identity<std::complex<double>>{});
    case DType::Int8:
      return visit(std::type_identity<int8_t>{});
    case DType::Int16:
      return visit(std::type_identity<int16_t>{});
    case DType::Int32:
      return visit(std::type_identity<int32_t>{});
    case DType::Int64:
      return visit(std::type_identity<int64_t>{});
    case DType::UInt8:
      return visit(std::type_identity<uint8_t>{});
    case DType::UInt16:
      return visit(std::type_identity<uint16_t>{});
    case DType::UInt32:
      return visit(std::type_identity<uint32_t>{});
    case DType::UInt64:
      return visit(std::type_identity<uint64_t>{});
    case DType::Bool:
      break;
  }
  return visit(std::type_identity<bool>{});
}

}  // namespace nanhunt
