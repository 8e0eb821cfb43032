// From a node to its functor.
#pragma once

#include "graph/body.h"
#include "kernels/functors.h"

namespace nanhunt {

// Calls visit(functor) for any element primitive but `select` and `convert`, which only choose or
// change a representation.
template <typename Visit>
NANHUNT_HD auto visit_functor(Primitive primitive, bool ignore_nan, Visit&& visit) {
  // clang-format off
  switch (primitive) {
    case Primitive::Neg: return visit(functors::Neg{});
    case Primitive::Abs: return visit(functors::Abs{});
    case Primitive::Sign: return visit(functors::Sign{});
    case Primitive::Floor: return visit(functors::Floor{});
    case Primitive::Ceil: return visit(functors::Ceil{});
    case Primitive::Trunc: return visit(functors::Trunc{});
    case Primitive::Round: return visit(functors::Round{});
    case Primitive::Exp: return visit(functors::Exp{});
    case Primitive::Expm1: return visit(functors::Expm1{});
    case Primitive::Sinh: return visit(functors::Sinh{});
    case Primitive::Cosh: return visit(functors::Cosh{});
    case Primitive::Log: return visit(functors::Log{});
    case Primitive::Log1p: return visit(functors::Log1p{});
    case Primitive::Sqrt: return visit(functors::Sqrt{});
    case Primitive::Rsqrt: return visit(functors::Rsqrt{});
    case Primitive::Cbrt: return visit(functors::Cbrt{});
    case Primitive::Asinh: return visit(functors::Asinh{});
    case Primitive::Sin: return visit(functors::Sin{});
    case Primitive::Cos: return visit(functors::Cos{});
    case Primitive::Tan: return visit(functors::Tan{});
    case Primitive::Asin: return visit(functors::Asin{});
    case Primitive::Acos: return visit(functors::Acos{});
    case Primitive::Acosh: return visit(functors::Acosh{});
    case Primitive::Atanh: return visit(functors::Atanh{});
    case Primitive::Erfinv: return visit(functors::Erfinv{});
    case Primitive::Atan: return visit(functors::Atan{});
    case Primitive::Tanh: return visit(functors::Tanh{});
    case Primitive::Logistic: return visit(functors::Logistic{});
    case Primitive::Erf: return visit(functors::Erf{});
    case Primitive::Erfc: return visit(functors::Erfc{});
    case Primitive::Lgamma: return visit(functors::Lgamma{});
    case Primitive::Digamma: return visit(functors::Digamma{});
    case Primitive::IsFinite: return visit(functors::IsFinite{});
    case Primitive::Signbit: return visit(functors::Signbit{});
    case Primitive::Not: return visit(functors::Not{});
    case Primitive::Real: return visit(functors::Real{});
    case Primitive::Imag: return visit(functors::Imag{});
    case Primitive::Complex: return visit(functors::Complex{});
    case Primitive::Add: return visit(functors::Add{});
    case Primitive::Sub: return visit(functors::Sub{});
    case Primitive::Mul: return visit(functors::Mul{});
    case Primitive::Div: return visit(functors::Div{});
    case Primitive::Rem: return visit(functors::Rem{});
    case Primitive::Pow: return visit(functors::Pow{});
    case Primitive::Atan2: return visit(functors::Atan2{});
    case Primitive::Nextafter: return visit(functors::Nextafter{});
    case Primitive::Hypot: return visit(functors::Hypot{});
    case Primitive::And: return visit(functors::And{});
    case Primitive::Or: return visit(functors::Or{});
    case Primitive::Xor: return visit(functors::Xor{});
    case Primitive::Shl: return visit(functors::Shl{});
    case Primitive::Shr: return visit(functors::Shr{});
    case Primitive::Eq: return visit(functors::Eq{});
    case Primitive::Ne: return visit(functors::Ne{});
    case Primitive::Lt: return visit(functors::Lt{});
    case Primitive::Le: return visit(functors::Le{});
    case Primitive::Gt: return visit(functors::Gt{});
    case Primitive::Ge: return visit(functors::Ge{});
    // clang-format on
    case Primitive::Max:
      return ignore_nan ? visit(functors::MaxIgnoringNan{}) : visit(functors::Max{});
    case Primitive::Min:
      return ignore_nan ? visit(functors::MinIgnoringNan{}) : visit(functors::Min{});
    default:
      impossible("the primitive has no functor");
  }
}

template <typename Visit>
auto visit_functor(const Node& node, Visit&& visit) {
  return visit_functor(node.primitive, node.ignore_nan, visit);
}

// Calls visit(functor) for any `combine` but `set`.
template <typename Visit>
NANHUNT_HD auto visit_combiner(Combine combine, bool ignore_nan, Visit&& visit) {
  switch (combine) {
    case Combine::Sum:
      return visit(functors::Add{});
    case Combine::Prod:
      return visit(functors::Mul{});
    case Combine::Max:
      return ignore_nan ? visit(functors::MaxIgnoringNan{}) : visit(functors::Max{});
    case Combine::Min:
      return ignore_nan ? visit(functors::MinIgnoringNan{}) : visit(functors::Min{});
    case Combine::LogSumExp:
      return visit(functors::LogAddExp{});
    default:
      impossible("the combine has no functor");
  }
}

}  // namespace nanhunt
