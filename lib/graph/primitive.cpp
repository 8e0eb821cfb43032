#include "graph/primitive.h"

#include <array>

#include "graph/type_rules.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

using enum Family;
using enum Overflow;

constexpr size_t kMany = SIZE_MAX;
constexpr int kInexact = kFloats | kComplexes;
constexpr int kNumbers = kInexact | kIntegers;
constexpr int kOrdered = kFloats | kIntegers | kBools;
constexpr bool kOpen = true;

constexpr auto kPrimitives = std::to_array<PrimitiveInfo>({
#define PRIMITIVE(Id, name, family, fewest, most, types, type_rule, reads, raises, ...) \
  {Primitive::Id, name, family, fewest, most, types, type_rule, reads, raises, Maths __VA_ARGS__},
#define ELEMENT(Id, name, arity, types, type_rule, ...)                                    \
  PRIMITIVE(Id, name, Element, arity, arity, types, type_rule, Reads::Same, Raises::Never, \
            __VA_ARGS__)
#include "graph/primitives.inc"
});

}  // namespace

std::span<const PrimitiveInfo> all_primitives() {
  return kPrimitives;
}

const PrimitiveInfo& info(Primitive primitive) {
  return kPrimitives[static_cast<size_t>(primitive)];
}

Primitive parse_primitive(std::string_view name) {
  for (const PrimitiveInfo& row : kPrimitives) {
    if (row.name == name) {
      return row.primitive;
    }
  }
  fail("'", name, "' is no primitive");
}

}  // namespace nanhunt
