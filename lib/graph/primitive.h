// The closed set of primitives. docs/primitives.md says what each computes.
#pragma once

#include <cstdint>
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
  Eigh, Svd, CtcLoss, CtcLossGrad, Fft, Check,
};
// clang-format on

// The sections of docs/primitives.md.
enum class Family : uint8_t { Source, Element, Move, Axes, Product, Matrix, Sequence, Check };

struct Node;
using ArgTypes = std::span<const TensorType>;

struct PrimitiveInfo {
  Primitive primitive;
  std::string_view name;
  Family family;
  size_t min_args;
  size_t max_args;
  int types;  // The TypeSet of the first argument.
  // Gives the result's type, or throws if the node is malformed.
  TensorType (*type_rule)(const Node&, ArgTypes);
};

std::span<const PrimitiveInfo> all_primitives();
const PrimitiveInfo& info(Primitive primitive);
Primitive parse_primitive(std::string_view name);

}  // namespace nanhunt
