// The element types of the safetensors format.
#pragma once

#include <optional>
#include <string_view>

#include "tensor/dtype.h"

namespace nanhunt {

struct ElementType {
  std::string_view code;  // As a header spells it.
  std::string_view name;
  int64_t bits;
  // The type that it is scanned as. Empty if its data is not read, which is right only for a type
  // that has no NaN or Inf and whose values all fit in float16.
  std::optional<DType> dtype;
  // Widens a type that DType lacks to float32.
  float (*widen)(uint8_t pattern) = nullptr;
};

// Null if there is none.
const ElementType* find_element_type(std::string_view code);

}  // namespace nanhunt
