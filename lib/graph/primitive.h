// The closed set of primitives. docs/primitives.md says what each computes.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tensor/layout.h"

namespace nanhunt {

// clang-format off
enum class Primitive : uint8_t {
  Constant, Iota, Neg, Abs, Sign, Floor, Ceil,
  Trunc, Round, Exp, Expm1, Sinh, Cosh, Log,
  Log1p, Sqrt, Rsqrt, Cbrt, Asinh, Sin, Cos,
  Tan, Asin, Acos, Acosh, Atanh, Erfinv, Atan,
  Tanh, Logistic, Erf, Erfc, Lgamma, Digamma, IsFinite,
  Signbit, Not, Real, Imag, Complex, Add, Sub,
  Mul, Div, Rem, Pow, Max, Min, Atan2,
  Nextafter, Hypot, And, Or, Xor, Shl, Shr,
  Eq, Ne, Lt, Le, Gt, Ge, Select,
  Convert, View, Fold, Bitcast, Concat, Pad, Gather,
  Scatter, Nonzero, Reduce, ArgReduce, Scan, Argsort, Dot,
  Conv, ConvInputGrad, ConvWeightGrad, Cholesky, TriangularSolve, Lu, Qr,
  Eigh, Svd, CtcLoss, CtcLossGrad, Fft, Check,  // Stays the last.
};
// clang-format on

// The sections of docs/primitives.md.
enum class Family : uint8_t { Source, Element, Move, Axes, Product, Matrix, Sequence, Check };

// Which elements of an argument an element of the result is computed from.
enum class Reads : uint8_t {
  Nothing,
  Same,         // The one at its place, after broadcasting.
  Chosen,       // As Same, on the side that the condition takes.
  Strided,      // The one that the node's strides lead to.
  Folded,       // All that the node's strides lead to it.
  Bytes,        // Those that share its bytes.
  Joined,       // The one at its place in a concatenation.
  Padded,       // The one at its place inside the padding, else the fill.
  Indexed,      // Those that the indexes name.
  Found,        // The true element that it gives the position of.
  Reduced,      // All along the reduced axes.
  Prefix,       // Those up to its place along the axis.
  Axis,         // All along the axis.
  RowOrColumn,  // A row of the first matrix, and a column of the second.
  Window,       // A window of a convolution.
  Matrix,       // A whole matrix.
  Sample,       // A whole sample.
  LastAxis,
};

// How finite arguments can give a result that is too large for its type.
enum class Overflow : uint8_t { Never, Arithmetic, Exponential, BySumOrProduct, OffPole };

// Where a primitive fails on finite, real arguments.
struct Maths {
  Overflow overflow = Overflow::Never;
  // It is defined wherever the first argument is strictly between these.
  double low = -HUGE_VAL;
  double high = HUGE_VAL;
  std::optional<size_t> pole{};  // The argument that must not be 0.
  bool singular = false;         // The value or the slope is not finite at some point.
  std::string_view domain{};     // In words, where it is not every number.

  bool is_bounded() const { return std::isfinite(low) || std::isfinite(high); }
};

enum class Raises : uint8_t { Never, OnBadIndex, Sometimes };

struct Node;
using ArgTypes = std::span<const TensorType>;

// Gives the result's type, or throws if the node is malformed.
using TypeRule = TensorType (*)(const Node&, ArgTypes);

// A column that has no default, so that a row without it does not compile.
template <typename Value>
struct Required {
  constexpr Required(Value given) : value(given) {}   // NOLINT(google-explicit-constructor)
  constexpr operator Value() const { return value; }  // NOLINT(google-explicit-constructor)
  Value value;
};

struct PrimitiveInfo {
  Primitive primitive;
  std::string_view name;
  Family family;
  size_t min_args;
  size_t max_args;
  int types;  // The TypeSet of the first argument.
  TypeRule type_rule;
  Reads reads;
  Maths maths;
  Required<Raises> raises;
};

std::span<const PrimitiveInfo> all_primitives();
const PrimitiveInfo& info(Primitive primitive);
Primitive parse_primitive(std::string_view name);

}  // namespace nanhunt
