#include "graph/primitive.h"

#include <array>

#include "graph/type_rules.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

using P = Primitive;
using enum Family;
using enum Raises;
constexpr size_t kMany = SIZE_MAX;
constexpr int kInexact = kFloats | kComplexes;
constexpr int kNumbers = kInexact | kIntegers;
constexpr int kOrdered = kFloats | kIntegers | kBools;

constexpr Maths kTotal;
constexpr Maths kGrows{.overflow = Overflow::Arithmetic};
constexpr Maths kCombines{.overflow = Overflow::BySumOrProduct};
constexpr Maths kExponential{.overflow = Overflow::Exponential};
constexpr Maths kLog{.low = 0, .pole = 0, .singular = true, .domain = "positive numbers"};
constexpr Maths kLog1p{.low = -1, .singular = true, .domain = "numbers above -1"};
constexpr Maths kSqrt{.low = 0, .singular = true, .domain = "numbers that are not negative"};
constexpr Maths kRsqrt = kLog;
constexpr Maths kCbrt{.singular = true};
constexpr Maths kArcsine{.low = -1, .high = 1, .singular = true, .domain = "[-1, 1]"};
constexpr Maths kAcosh{.low = 1, .singular = true, .domain = "numbers from 1 up"};
constexpr Maths kAtanh{
    .low = -1, .high = 1, .singular = true, .domain = "numbers strictly between -1 and 1"};
constexpr Maths kGamma{.overflow = Overflow::OffPole,
                       .low = 0,
                       .singular = true,
                       .domain = "numbers other than 0 and the negative integers"};
constexpr Maths kQuotient{.overflow = Overflow::OffPole, .pole = 1, .singular = true};
constexpr Maths kRemainder{.pole = 1};
constexpr Maths kPower{.overflow = Overflow::OffPole,
                       .low = 0,
                       .pole = 0,
                       .singular = true,
                       .domain = "whole exponents if the base is negative"};
constexpr Maths kAngle{.singular = true};
constexpr Maths kLength{.overflow = Overflow::Arithmetic, .singular = true};

constexpr auto kPrimitives = std::to_array<PrimitiveInfo>({
    {P::Constant, "constant", Source, 0, 0, kAnyType, source_type, Reads::Nothing, kTotal, Never},
    {P::Iota, "iota", Source, 0, 0, kAnyType, source_type, Reads::Nothing, kTotal, Never},
    {P::Neg, "neg", Element, 1, 1, kNumbers, same_type, Reads::Same, kTotal, Never},
    {P::Abs, "abs", Element, 1, 1, kNumbers, real_type, Reads::Same, kTotal, Never},
    {P::Sign, "sign", Element, 1, 1, kFloats | kIntegers, same_type, Reads::Same, kTotal, Never},
    {P::Floor, "floor", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Ceil, "ceil", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Trunc, "trunc", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Round, "round", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Exp, "exp", Element, 1, 1, kInexact, same_type, Reads::Same, kExponential, Never},
    {P::Expm1, "expm1", Element, 1, 1, kFloats, same_type, Reads::Same, kExponential, Never},
    {P::Sinh, "sinh", Element, 1, 1, kFloats, same_type, Reads::Same, kExponential, Never},
    {P::Cosh, "cosh", Element, 1, 1, kFloats, same_type, Reads::Same, kExponential, Never},
    {P::Log, "log", Element, 1, 1, kInexact, same_type, Reads::Same, kLog, Never},
    {P::Log1p, "log1p", Element, 1, 1, kFloats, same_type, Reads::Same, kLog1p, Never},
    {P::Sqrt, "sqrt", Element, 1, 1, kInexact, same_type, Reads::Same, kSqrt, Never},
    {P::Rsqrt, "rsqrt", Element, 1, 1, kFloats, same_type, Reads::Same, kRsqrt, Never},
    {P::Cbrt, "cbrt", Element, 1, 1, kFloats, same_type, Reads::Same, kCbrt, Never},
    {P::Asinh, "asinh", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Sin, "sin", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Cos, "cos", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Tan, "tan", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Asin, "asin", Element, 1, 1, kFloats, same_type, Reads::Same, kArcsine, Never},
    {P::Acos, "acos", Element, 1, 1, kFloats, same_type, Reads::Same, kArcsine, Never},
    {P::Acosh, "acosh", Element, 1, 1, kFloats, same_type, Reads::Same, kAcosh, Never},
    {P::Atanh, "atanh", Element, 1, 1, kFloats, same_type, Reads::Same, kAtanh, Never},
    {P::Erfinv, "erfinv", Element, 1, 1, kFloats, same_type, Reads::Same, kAtanh, Never},
    {P::Atan, "atan", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Tanh, "tanh", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Logistic, "logistic", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Erf, "erf", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Erfc, "erfc", Element, 1, 1, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Lgamma, "lgamma", Element, 1, 1, kFloats, same_type, Reads::Same, kGamma, Never},
    {P::Digamma, "digamma", Element, 1, 1, kFloats, same_type, Reads::Same, kGamma, Never},
    {P::IsFinite, "is_finite", Element, 1, 1, kFloats, bool_type, Reads::Same, kTotal, Never},
    {P::Signbit, "signbit", Element, 1, 1, kFloats, bool_type, Reads::Same, kTotal, Never},
    {P::Not, "not", Element, 1, 1, kIntegers | kBools, same_type, Reads::Same, kTotal, Never},
    {P::Real, "real", Element, 1, 1, kComplexes, real_type, Reads::Same, kTotal, Never},
    {P::Imag, "imag", Element, 1, 1, kComplexes, real_type, Reads::Same, kTotal, Never},
    {P::Complex, "complex", Element, 2, 2, kFloats, complex_type, Reads::Same, kTotal, Never},
    {P::Add, "add", Element, 2, 2, kNumbers, same_type, Reads::Same, kGrows, Never},
    {P::Sub, "sub", Element, 2, 2, kNumbers, same_type, Reads::Same, kGrows, Never},
    {P::Mul, "mul", Element, 2, 2, kNumbers, same_type, Reads::Same, kGrows, Never},
    {P::Div, "div", Element, 2, 2, kNumbers, same_type, Reads::Same, kQuotient, Never},
    {P::Rem, "rem", Element, 2, 2, kFloats | kIntegers, same_type, Reads::Same, kRemainder, Never},
    {P::Pow, "pow", Element, 2, 2, kFloats | kIntegers, same_type, Reads::Same, kPower, Never},
    {P::Max, "max", Element, 2, 2, kOrdered, same_type, Reads::Same, kTotal, Never},
    {P::Min, "min", Element, 2, 2, kOrdered, same_type, Reads::Same, kTotal, Never},
    {P::Atan2, "atan2", Element, 2, 2, kFloats, same_type, Reads::Same, kAngle, Never},
    {P::Nextafter, "nextafter", Element, 2, 2, kFloats, same_type, Reads::Same, kTotal, Never},
    {P::Hypot, "hypot", Element, 2, 2, kFloats, same_type, Reads::Same, kLength, Never},
    {P::And, "and", Element, 2, 2, kIntegers | kBools, same_type, Reads::Same, kTotal, Never},
    {P::Or, "or", Element, 2, 2, kIntegers | kBools, same_type, Reads::Same, kTotal, Never},
    {P::Xor, "xor", Element, 2, 2, kIntegers | kBools, same_type, Reads::Same, kTotal, Never},
    {P::Shl, "shl", Element, 2, 2, kIntegers, same_type, Reads::Same, kTotal, Never},
    {P::Shr, "shr", Element, 2, 2, kIntegers, same_type, Reads::Same, kTotal, Never},
    {P::Eq, "eq", Element, 2, 2, kAnyType, bool_type, Reads::Same, kTotal, Never},
    {P::Ne, "ne", Element, 2, 2, kAnyType, bool_type, Reads::Same, kTotal, Never},
    {P::Lt, "lt", Element, 2, 2, kOrdered, bool_type, Reads::Same, kTotal, Never},
    {P::Le, "le", Element, 2, 2, kOrdered, bool_type, Reads::Same, kTotal, Never},
    {P::Gt, "gt", Element, 2, 2, kOrdered, bool_type, Reads::Same, kTotal, Never},
    {P::Ge, "ge", Element, 2, 2, kOrdered, bool_type, Reads::Same, kTotal, Never},
    {P::Select, "select", Element, 3, 3, kBools, select_type, Reads::Chosen, kTotal, Never},
    {P::Convert, "convert", Element, 1, 1, kAnyType, convert_type, Reads::Same, kGrows, Never},
    {P::View, "view", Move, 1, 1, kAnyType, view_type, Reads::Strided, kTotal, Never},
    {P::Fold, "fold", Move, 1, 1, kNumbers, fold_type, Reads::Folded, kGrows, Never},
    {P::Bitcast, "bitcast", Move, 1, 1, kAnyType, bitcast_type, Reads::Bytes, kTotal, Never},
    {P::Concat, "concat", Move, 1, kMany, kAnyType, concat_type, Reads::Joined, kTotal, Never},
    {P::Pad, "pad", Move, 2, 2, kAnyType, pad_type, Reads::Padded, kTotal, Never},
    {P::Gather, "gather", Move, 2, kMany, kAnyType, gather_type, Reads::Indexed, kTotal,
     OnBadIndex},
    {P::Scatter, "scatter", Move, 3, kMany, kAnyType, scatter_type, Reads::Indexed, kCombines,
     OnBadIndex},
    {P::Nonzero, "nonzero", Move, 1, 1, kBools, nonzero_type, Reads::Found, kTotal, Sometimes},
    {P::Reduce, "reduce", Axes, 1, 1, kAnyType, reduce_type, Reads::Reduced, kCombines, Never},
    {P::ArgReduce, "arg_reduce", Axes, 1, 1, kOrdered, arg_reduce_type, Reads::Reduced, kTotal,
     Never},
    {P::Scan, "scan", Axes, 1, 1, kAnyType, scan_type, Reads::Prefix, kCombines, Never},
    {P::Argsort, "argsort", Axes, 1, 1, kOrdered, argsort_type, Reads::Axis, kTotal, Never},
    {P::Dot, "dot", Product, 2, 2, kNumbers, dot_type, Reads::RowOrColumn, kGrows, Never},
    {P::Conv, "conv", Product, 2, 2, kFloats, conv_type, Reads::Window, kGrows, Never},
    {P::ConvInputGrad, "conv_input_grad", Product, 2, 2, kFloats, conv_input_grad_type,
     Reads::Window, kGrows, Never},
    {P::ConvWeightGrad, "conv_weight_grad", Product, 2, 2, kFloats, conv_weight_grad_type,
     Reads::Window, kGrows, Never},
    {P::Cholesky, "cholesky", Matrix, 1, 1, kInexact, cholesky_type, Reads::Matrix, kTotal, Never},
    {P::TriangularSolve, "triangular_solve", Matrix, 2, 2, kInexact, solve_type, Reads::Matrix,
     kTotal, Never},
    {P::Lu, "lu", Matrix, 1, 1, kInexact, lu_type, Reads::Matrix, kTotal, Never},
    {P::Qr, "qr", Matrix, 1, 1, kInexact, qr_type, Reads::Matrix, kTotal, Never},
    {P::Eigh, "eigh", Matrix, 1, 1, kInexact, eigh_type, Reads::Matrix, kTotal, Never},
    {P::Svd, "svd", Matrix, 1, 1, kInexact, svd_type, Reads::Matrix, kTotal, Never},
    {P::CtcLoss, "ctc_loss", Sequence, 4, 4, kFloats, ctc_type, Reads::Sample, kTotal, Sometimes},
    {P::CtcLossGrad, "ctc_loss_grad", Sequence, 4, 4, kFloats, ctc_type, Reads::Sample, kTotal,
     Sometimes},
    {P::Fft, "fft", Sequence, 1, 1, kComplexes, fft_type, Reads::LastAxis, kTotal, Never},
    {P::Check, "check", Check, 1, 1, kBools, same_type, Reads::Same, kTotal, Sometimes},
});

constexpr bool in_enum_order() {
  for (size_t i = 0; i < kPrimitives.size(); ++i) {
    if (static_cast<size_t>(kPrimitives[i].primitive) != i) {
      return false;
    }
  }
  return true;
}
static_assert(in_enum_order() && kPrimitives.back().primitive == P::Check);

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
