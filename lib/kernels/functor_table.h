// From a node to its functor.
#pragma once

#include "graph/body.h"
#include "kernels/functors.h"

namespace nanhunt {

// Calls visit(functor) for any element primitive but `select` and `convert`, which only choose or
// change a representation.
template <typename Visit>
NANHUNT_HD auto visit_functor(Primitive primitive, bool ignore_nan, Visit&& visit) {
  if (ignore_nan && primitive == Primitive::Max) {
    return visit(functors::MaxIgnoringNan{});
  }
  if (ignore_nan && primitive == Primitive::Min) {
    return visit(functors::MinIgnoringNan{});
  }
  switch (primitive) {
#define PRIMITIVE(...)
#define ELEMENT(Id, ...) \
  case Primitive::Id:    \
    return visit(functors::Id{});
#include "graph/primitives.inc"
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
