#include "harness.h"

namespace nanhunt::testing {
namespace {

using P = Primitive;

// The list as a column, which broadcasts against a list to give every pair.
Tensor column(const Tensor& values) {
  return values.with_layout(Layout::row_major({values.size(), 1}));
}

Tolerance tolerance_of(Primitive primitive, DType dtype) {
  if (primitive == P::Logistic) {
    return {4, 1e-30};  // As in the frameworks, it is 0 from where exp(-x) overflows.
  }
  // IEEE 754 fixes the results of these. The others come from a maths library.
  constexpr std::array kExact = {P::Neg,   P::Abs,     P::Sign, P::Floor,    P::Ceil, P::Trunc,
                                 P::Round, P::Complex, P::Add,  P::Sub,      P::Mul,  P::Div,
                                 P::Rem,   P::Max,     P::Min,  P::Nextafter};
  const bool is_exact = std::ranges::count(kExact, primitive) > 0;
  return {is_complex(dtype) || (is_float(dtype) && !is_exact) ? 4.0 : 0.0};
}

void add_functor_cases(Cases& cases, const PrimitiveInfo& row, DType dtype) {
  const bool binary = row.min_args == 2;
  const Tensor values = special_values(dtype, binary);
  const auto args = [&](const Tensor& first, const Tensor& second) {
    return binary ? std::vector{first, second} : std::vector{second};
  };
  const Node node{.primitive = row.primitive};
  const Tolerance tolerance = tolerance_of(row.primitive, dtype);
  cases.push_back({node, args(column(values), values), tolerance});
  if (dtype == Float32 || dtype == Float64) {
    cases.push_back({node, args(column(values), values), tolerance, true});
    cases.push_back({node, args(noise(dtype, {}), noise(dtype, {})), tolerance});
    cases.push_back({node, args(noise(dtype, {1, 3}), noise(dtype, {0, 3})), tolerance});
    cases.push_back({node, args(noise(dtype, {67}), noise(dtype, {2, 67})), tolerance});
  }
  if (row.primitive == P::Max || row.primitive == P::Min) {
    cases.push_back({{.primitive = row.primitive, .ignore_nan = true}, {column(values), values}});
  }
}

void add_typed_cases(Cases& cases, DType dtype) {
  const Tensor values = special_values(dtype, false);
  cases.push_back({{.primitive = P::Constant, .dtype = dtype, .value = {1e5, 2}, .shape = {2, 3}}});
  cases.push_back(
      {{.primitive = P::Constant, .dtype = dtype, .value = 9e18, .integer = INT64_MAX}});
  cases.push_back({{.primitive = P::Iota, .dtype = dtype, .shape = {300}}});
  cases.push_back(
      {{.primitive = P::Select}, {whole(Bool, {3, 1}, 0, 1), values, whole(dtype, {})}});
  for (const DType to : dtypes_in(kAnyType)) {
    cases.push_back({{.primitive = P::Convert, .dtype = to}, {values}});
    if (is_inexact(dtype) && is_integer(to)) {
      cases.push_back({{.primitive = P::Convert, .dtype = to, .saturate = true}, {values}});
    }
    if (is_float(dtype) && is_float(to)) {
      cases.push_back({{.primitive = P::Convert, .dtype = to}, {values}, {}, true});
    }
  }
}

}  // namespace

Cases element_cases() {
  Cases cases = {
      {{.primitive = P::Iota, .dtype = Int64, .shape = {0}}},
      {{.primitive = P::Exp}, {spoiled(noise(Float32, {70, 1001}))}, {4}},
      {{.primitive = P::Add}, {spoiled(noise(Float16, {70, 1, 91})), noise(Float16, {11, 1})}},
      {{.primitive = P::Check, .message = "passes"}, {whole(Bool, {4, 5}, 1, 1)}},
      {{.primitive = P::Check, .message = "fails"}, {list(Bool, {1, 1, 0})}},
      {{.primitive = P::Check, .message = "nothing fails"}, {list(Bool, {})}},
  };
  for (const PrimitiveInfo& row : all_primitives()) {
    if (!has_functor(row)) {
      continue;
    }
    for (const DType dtype : dtypes_in(row.types)) {
      if (row.primitive != P::Complex || !is_narrow_float(dtype)) {
        add_functor_cases(cases, row, dtype);
      }
    }
  }
  for (const DType dtype : dtypes_in(kAnyType)) {
    add_typed_cases(cases, dtype);
  }
  return cases;
}

}  // namespace nanhunt::testing
