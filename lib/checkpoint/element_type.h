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
  // What it is scanned as. Empty for a type that is not read, which must have no pattern for NaN or
  // Inf and no value beyond float16.
  std::optional<DType> dtype;
  // Widens a type that DType lacks to float32.
  float (*widen)(uint8_t pattern) = nullptr;
};

// Null if there is none.
const ElementType* find_element_type(std::string_view code);

}  // namespace nanhunt
