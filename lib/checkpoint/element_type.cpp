#include "checkpoint/element_type.h"

#include <algorithm>
#include <array>

namespace nanhunt {
namespace {

ElementType same_as(std::string_view code, DType dtype) {
  return {code, info(dtype).name, 8 * info(dtype).bytes, dtype};
}

}  // namespace

const ElementType* find_element_type(std::string_view code) {
  static const auto types = std::to_array<ElementType>({
      same_as("F64", DType::Float64),
      same_as("F32", DType::Float32),
      same_as("F16", DType::Float16),
      same_as("BF16", DType::BFloat16),
      same_as("F8_E4M3", DType::Float8E4M3),
      same_as("F8_E5M2", DType::Float8E5M2),
      {"F8_E4M3FNUZ", "float8_e4m3fnuz", 8, DType::Float32, widen_fnuz<3>},
      {"F8_E5M2FNUZ", "float8_e5m2fnuz", 8, DType::Float32, widen_fnuz<2>},
      {"F8_E8M0", "float8_e8m0fnu", 8, DType::Float32, widen_e8m0},
      // The format does not say how these are packed into bytes. Their largest values are 7.5 and
      // 28.
      {"F6_E2M3", "float6_e2m3fn", 6, std::nullopt},
      {"F6_E3M2", "float6_e3m2fn", 6, std::nullopt},
      {"F4", "float4_e2m1fn", 4, DType::Float32, widen_e2m1},
      same_as("C64", DType::Complex64),
      same_as("I8", DType::Int8),
      same_as("I16", DType::Int16),
      same_as("I32", DType::Int32),
      same_as("I64", DType::Int64),
      same_as("U8", DType::UInt8),
      same_as("U16", DType::UInt16),
      same_as("U32", DType::UInt32),
      same_as("U64", DType::UInt64),
      same_as("BOOL", DType::Bool),
  });
  const auto* found = std::ranges::find(types, code, &ElementType::code);
  return found == types.end() ? nullptr : found;
}

}  // namespace nanhunt
