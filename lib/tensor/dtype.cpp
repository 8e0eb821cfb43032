#include "tensor/dtype.h"

#include <array>
#include <cfloat>

#include "tensor/error.h"

namespace nanhunt {
namespace {

constexpr std::array<DTypeInfo, 17> kTypes = {{
    {"float64", 8, kFloats, DBL_MAX, DBL_TRUE_MIN, DBL_EPSILON},
    {"float32", 4, kFloats, FLT_MAX, FLT_TRUE_MIN, FLT_EPSILON},
    {"float16", 2, kFloats, 65504, 0x1p-24, 0x1p-10},
    {"bfloat16", 2, kFloats, 0x1.fep127, 0x1p-133, 0x1p-7},
    {"float8_e4m3fn", 1, kFloats, 448, 0x1p-9, 0x1p-3},
    {"float8_e5m2", 1, kFloats, 57344, 0x1p-16, 0x1p-2},
    {"complex64", 8, kComplexes, FLT_MAX, FLT_TRUE_MIN, FLT_EPSILON},
    {"complex128", 16, kComplexes, DBL_MAX, DBL_TRUE_MIN, DBL_EPSILON},
    {"int8", 1, kIntegers},
    {"int16", 2, kIntegers},
    {"int32", 4, kIntegers},
    {"int64", 8, kIntegers},
    {"uint8", 1, kIntegers},
    {"uint16", 2, kIntegers},
    {"uint32", 4, kIntegers},
    {"uint64", 8, kIntegers},
    {"bool", 1, kBools},
}};

}  // namespace

const DTypeInfo& info(DType dtype) {
  return kTypes[static_cast<size_t>(dtype)];
}

DType parse_dtype(std::string_view name) {
  for (size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].name == name) {
      return static_cast<DType>(i);
    }
  }
  fail("'", name, "' is no element type");
}

double round_to(DType dtype, double value) {
  return visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (kIsNarrowFloat<T> || std::is_same_v<T, float>) {
      return static_cast<double>(static_cast<T>(value));
    } else {
      return value;
    }
  });
}

}  // namespace nanhunt
