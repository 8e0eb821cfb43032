// The closed set of primitives. primitives.inc lists them, and docs/primitives.md says what each
// computes.
#pragma once

#include <cmath>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>
#include <string_view>

#include "tensor/layout.h"

namespace nanhunt {

enum class Primitive : uint8_t {
#define PRIMITIVE(Id, ...) Id,
#define ELEMENT(Id, ...) Id,
#include "graph/primitives.inc"
};

inline constexpr size_t kPrimitiveCount = std::size({
#define PRIMITIVE(Id, ...) Primitive::Id,
#define ELEMENT(Id, ...) Primitive::Id,
#include "graph/primitives.inc"
});

// The sections of docs/primitives.md.
enum class Family : uint8_t { Source, Element, Move, Axes, Product, Matrix, Sequence, Check };

// Which elements of an argument an element of the result is computed from.
enum class Reads : uint8_t {
  Nothing,
  Same,         // The one at the same index, after broadcasting.
  Chosen,       // As Same, on the side that the condition takes.
  Strided,      // The one that the node's strides lead to.
  Folded,       // All that the node's strides add into it.
  Bytes,        // Those that share its bytes.
  Joined,       // The matching one in a concatenation.
  Padded,       // The matching one inside the padding, else the fill value.
  Indexed,      // Those that the indexes name.
  Found,        // The true element that it gives the position of.
  Reduced,      // All along the reduced axes.
  Prefix,       // Those up to its index along the axis.
  Axis,         // All along the axis.
  RowOrColumn,  // A row of the first matrix, and a column of the second.
  Window,       // A window of a convolution.
  Matrix,       // A whole matrix.
  Sample,       // A whole sample.
  LastAxis,
};

// How finite arguments can give a result that is too large for its type. BySumOrProduct depends on
// the node's `combine`. OffPole is near a pole, as for a tiny divisor.
enum class Overflow : uint8_t { Never, Arithmetic, Exponential, BySumOrProduct, OffPole };

// Limits on a result that hold whatever the arguments are.
struct ResultBounds {
  double low = -HUGE_VAL;
  double high = HUGE_VAL;
  bool is_open = false;  // It only approaches them, as tanh does.
};

// What blame, the causes and the audit know of a primitive as a function of finite, real numbers.
// The default is a smooth function that is defined everywhere and cannot overflow.
struct Maths {
  Overflow overflow = Overflow::Never;
  // It is defined wherever the first argument is strictly between these.
  double low = -HUGE_VAL;
  double high = HUGE_VAL;
  std::optional<size_t> pole{};  // The argument that must not be 0.
  bool singular = false;         // The value or the slope is not finite at some point.
  std::string_view domain{};     // In words, where it is not every number.
  ResultBounds bounds{};

  bool is_bounded() const { return std::isfinite(low) || std::isfinite(high); }
};

enum class Raises : uint8_t { Never, OnBadIndex, Sometimes };

struct Node;
using ArgTypes = std::span<const TensorType>;

// Gives the result's type, or throws if the node is malformed.
using TypeRule = TensorType (*)(const Node&, ArgTypes);

struct PrimitiveInfo {
  Primitive primitive;
  std::string_view name;
  Family family;
  size_t min_args;
  size_t max_args;
  int types;  // The TypeSet of the first argument.
  TypeRule type_rule;
  Reads reads;
  Raises raises;
  Maths maths;
};

std::span<const PrimitiveInfo> all_primitives();
const PrimitiveInfo& info(Primitive primitive);
Primitive parse_primitive(std::string_view name);

// Whether each element of the result needs only the same element of the arguments, if any.
inline bool is_elementwise(Primitive primitive) {
  const Family family = info(primitive).family;
  return family == Family::Source || family == Family::Element;
}

inline bool is_elementwise_or_move(Primitive primitive) {
  return is_elementwise(primitive) || info(primitive).family == Family::Move;
}

}  // namespace nanhunt
