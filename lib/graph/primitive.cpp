#include "graph/primitive.h"

#include <array>

#include "graph/type_rules.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

using P = Primitive;
using enum Family;
constexpr size_t kMany = SIZE_MAX;

constexpr auto kPrimitives = std::to_array<PrimitiveInfo>({
    {P::Constant, "constant", Source, 0, 0, kAnyType, source_type},
    {P::Iota, "iota", Source, 0, 0, kAnyType, source_type},
    {P::Neg, "neg", Element, 1, 1, kFloats | kComplexes | kIntegers, same_type},
    {P::Abs, "abs", Element, 1, 1, kFloats | kComplexes | kIntegers, real_type},
    {P::Sign, "sign", Element, 1, 1, kFloats | kIntegers, same_type},
    {P::Floor, "floor", Element, 1, 1, kFloats, same_type},
    {P::Ceil, "ceil", Element, 1, 1, kFloats, same_type},
    {P::Trunc, "trunc", Element, 1, 1, kFloats, same_type},
    {P::Round, "round", Element, 1, 1, kFloats, same_type},
    {P::Exp, "exp", Element, 1, 1, kFloats | kComplexes, same_type},
    {P::Expm1, "expm1", Element, 1, 1, kFloats, same_type},
    {P::Sinh, "sinh", Element, 1, 1, kFloats, same_type},
    {P::Cosh, "cosh", Element, 1, 1, kFloats, same_type},
    {P::Log, "log", Element, 1, 1, kFloats | kComplexes, same_type},
    {P::Log1p, "log1p", Element, 1, 1, kFloats, same_type},
    {P::Sqrt, "sqrt", Element, 1, 1, kFloats | kComplexes, same_type},
    {P::Rsqrt, "rsqrt", Element, 1, 1, kFloats, same_type},
    {P::Cbrt, "cbrt", Element, 1, 1, kFloats, same_type},
    {P::Asinh, "asinh", Element, 1, 1, kFloats, same_type},
    {P::Sin, "sin", Element, 1, 1, kFloats, same_type},
    {P::Cos, "cos", Element, 1, 1, kFloats, same_type},
    {P::Tan, "tan", Element, 1, 1, kFloats, same_type},
    {P::Asin, "asin", Element, 1, 1, kFloats, same_type},
    {P::Acos, "acos", Element, 1, 1, kFloats, same_type},
    {P::Acosh, "acosh", Element, 1, 1, kFloats, same_type},
    {P::Atanh, "atanh", Element, 1, 1, kFloats, same_type},
    {P::Erfinv, "erfinv", Element, 1, 1, kFloats, same_type},
    {P::Atan, "atan", Element, 1, 1, kFloats, same_type},
    {P::Tanh, "tanh", Element, 1, 1, kFloats, same_type},
    {P::Logistic, "logistic", Element, 1, 1, kFloats, same_type},
    {P::Erf, "erf", Element, 1, 1, kFloats, same_type},
    {P::Erfc, "erfc", Element, 1, 1, kFloats, same_type},
    {P::Lgamma, "lgamma", Element, 1, 1, kFloats, same_type},
    {P::Digamma, "digamma", Element, 1, 1, kFloats, same_type},
    {P::IsFinite, "is_finite", Element, 1, 1, kFloats, bool_type},
    {P::Signbit, "signbit", Element, 1, 1, kFloats, bool_type},
    {P::Not, "not", Element, 1, 1, kIntegers | kBools, same_type},
    {P::Real, "real", Element, 1, 1, kComplexes, real_type},
    {P::Imag, "imag", Element, 1, 1, kComplexes, real_type},
    {P::Complex, "complex", Element, 2, 2, kFloats, complex_type},
    {P::Add, "add", Element, 2, 2, kFloats | kComplexes | kIntegers, same_type},
    {P::Sub, "sub", Element, 2, 2, kFloats | kComplexes | kIntegers, same_type},
    {P::Mul, "mul", Element, 2, 2, kFloats | kComplexes | kIntegers, same_type},
    {P::Div, "div", Element, 2, 2, kFloats | kComplexes | kIntegers, same_type},
    {P::Rem, "rem", Element, 2, 2, kFloats | kIntegers, same_type},
    {P::Pow, "pow", Element, 2, 2, kFloats | kIntegers, same_type},
    {P::Max, "max", Element, 2, 2, kFloats | kIntegers | kBools, same_type},
    {P::Min, "min", Element, 2, 2, kFloats | kIntegers | kBools, same_type},
    {P::Atan2, "atan2", Element, 2, 2, kFloats, same_type},
    {P::Nextafter, "nextafter", Element, 2, 2, kFloats, same_type},
    {P::Hypot, "hypot", Element, 2, 2, kFloats, same_type},
    {P::And, "and", Element, 2, 2, kIntegers | kBools, same_type},
    {P::Or, "or", Element, 2, 2, kIntegers | kBools, same_type},
    {P::Xor, "xor", Element, 2, 2, kIntegers | kBools, same_type},
    {P::Shl, "shl", Element, 2, 2, kIntegers, same_type},
    {P::Shr, "shr", Element, 2, 2, kIntegers, same_type},
    {P::Eq, "eq", Element, 2, 2, kAnyType, bool_type},
    {P::Ne, "ne", Element, 2, 2, kAnyType, bool_type},
    {P::Lt, "lt", Element, 2, 2, kFloats | kIntegers | kBools, bool_type},
    {P::Le, "le", Element, 2, 2, kFloats | kIntegers | kBools, bool_type},
    {P::Gt, "gt", Element, 2, 2, kFloats | kIntegers | kBools, bool_type},
    {P::Ge, "ge", Element, 2, 2, kFloats | kIntegers | kBools, bool_type},
    {P::Select, "select", Element, 3, 3, kBools, select_type},
    {P::Convert, "convert", Element, 1, 1, kAnyType, convert_type},
    {P::View, "view", Move, 1, 1, kAnyType, view_type},
    {P::Fold, "fold", Move, 1, 1, kFloats | kComplexes | kIntegers, fold_type},
    {P::Bitcast, "bitcast", Move, 1, 1, kAnyType, bitcast_type},
    {P::Concat, "concat", Move, 1, kMany, kAnyType, concat_type},
    {P::Pad, "pad", Move, 2, 2, kAnyType, pad_type},
    {P::Gather, "gather", Move, 2, kMany, kAnyType, gather_type},
    {P::Scatter, "scatter", Move, 3, kMany, kAnyType, scatter_type},
    {P::Nonzero, "nonzero", Move, 1, 1, kBools, nonzero_type},
    {P::Reduce, "reduce", Axes, 1, 1, kAnyType, reduce_type},
    {P::ArgReduce, "arg_reduce", Axes, 1, 1, kFloats | kIntegers | kBools, arg_reduce_type},
    {P::Scan, "scan", Axes, 1, 1, kAnyType, scan_type},
    {P::Argsort, "argsort", Axes, 1, 1, kFloats | kIntegers | kBools, argsort_type},
    {P::Dot, "dot", Product, 2, 2, kFloats | kComplexes | kIntegers, dot_type},
    {P::Conv, "conv", Product, 2, 2, kFloats, conv_type},
    {P::ConvInputGrad, "conv_input_grad", Product, 2, 2, kFloats, conv_input_grad_type},
    {P::ConvWeightGrad, "conv_weight_grad", Product, 2, 2, kFloats, conv_weight_grad_type},
    {P::Cholesky, "cholesky", Matrix, 1, 1, kFloats | kComplexes, cholesky_type},
    {P::TriangularSolve, "triangular_solve", Matrix, 2, 2, kFloats | kComplexes, solve_type},
    {P::Lu, "lu", Matrix, 1, 1, kFloats | kComplexes, lu_type},
    {P::Qr, "qr", Matrix, 1, 1, kFloats | kComplexes, qr_type},
    {P::Eigh, "eigh", Matrix, 1, 1, kFloats | kComplexes, eigh_type},
    {P::Svd, "svd", Matrix, 1, 1, kFloats | kComplexes, svd_type},
    {P::CtcLoss, "ctc_loss", Sequence, 4, 4, kFloats, ctc_type},
    {P::CtcLossGrad, "ctc_loss_grad", Sequence, 4, 4, kFloats, ctc_type},
    {P::Fft, "fft", Sequence, 1, 1, kComplexes, fft_type},
    {P::Check, "check", Check, 1, 1, kBools, same_type},
});

constexpr bool in_enum_order() {
  for (size_t i = 0; i < kPrimitives.size(); ++i) {
    if (static_cast<size_t>(kPrimitives[i].primitive) != i) {
      return false;
    }
  }
  return true;
}
static_assert(in_enum_order());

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
