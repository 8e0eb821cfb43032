#include "harness.h"

namespace nanhunt::testing {
namespace {

using P = Primitive;

Node along(Primitive primitive, Combine combine, Shape axes, bool ignore_nan = false) {
  return {.primitive = primitive,
          .axes = std::move(axes),
          .combine = combine,
          .ignore_nan = ignore_nan};
}
Node argsort(int64_t axis, bool descending) {
  return {.primitive = P::Argsort, .axes = {axis}, .descending = descending};
}

void add_combine_cases(Cases& cases, DType dtype, Combine combine, bool ignore_nan) {
  const auto some = [&](const Shape& shape) {
    if (combine == Prod) {
      return whole(dtype, shape, is_complex(dtype) ? 0 : -1, 1);
    }
    return spoiled(whole(dtype, shape));
  };
  const auto node = [&](Primitive primitive, Shape axes) {
    return along(primitive, combine, std::move(axes), ignore_nan);
  };
  cases.push_back({node(P::Reduce, {1}), {some({5, 37})}});
  cases.push_back({node(P::Reduce, {0}), {some({3, 37})}});
  cases.push_back({node(P::Reduce, {1}), {some({2, 0})}});
  cases.push_back({node(P::Scan, {0}), {some({6, 3})}});
  if (combine == Max || combine == Min) {
    cases.push_back({node(P::ArgReduce, {1}), {some({4, 7, 2})}});
    cases.push_back({node(P::ArgReduce, {0}), {tensor(dtype, {2, 2}, {kNaN, kNaN, kNaN, 1})}});
  }
}

}  // namespace

Cases axes_cases() {
  const auto some = [](const Shape& shape) { return spoiled(whole(Float32, shape)); };
  const Tolerance of_sum{8, 100};
  Cases cases = {
      {along(P::Reduce, Sum, {}), {some({})}},
      {along(P::Reduce, Sum, {}), {some({40, 2})}},
      {along(P::Reduce, Sum, {1}), {some({0, 2})}},
      {along(P::Reduce, Sum, {0}), {list(Float16, {60000, 60000, -60000})}},
      {along(P::Reduce, Sum, {0}), {list(Float32, {3e38, 3e38})}},
      {along(P::Reduce, Sum, {0}), {list(Float32, {1e-38, 1e-38})}, {}, true},
      {along(P::Reduce, Sum, {0, 1}), {noise(Float32, {70, 1001})}, of_sum},
      {along(P::Reduce, Sum, {1}), {spoiled(noise(Float32, {30, 2300}))}, of_sum},
      {along(P::Reduce, Sum, {1}), {spoiled(noise(Float32, {700, 100}))}, of_sum},
      {along(P::Reduce, Sum, {0}), {spoiled(noise(Float32, {130, 1100}))}, of_sum},
      // In float64 the reference's own sum drifts.
      {along(P::Reduce, Sum, {0}), {noise(Float64, {5000, 3})}, {64, 100}},
      {along(P::Reduce, Sum, {2, 0}), {spoiled(noise(Float32, {30, 6, 49}))}, of_sum},
      {along(P::Reduce, Max, {1, 3}), {some({9, 3, 8, 3})}},
      {along(P::Reduce, Max, {1}), {some({9, 1024})}},
      {along(P::Reduce, Min, {1}, true), {some({9, 1025})}},
      {along(P::ArgReduce, Max, {1}), {some({8000, 9})}},
      {along(P::Scan, Sum, {1}), {noise(Float32, {2, 5000})}},
      {along(P::Scan, Sum, {1}), {some({3, 0})}},
      {along(P::Scan, LogSumExp, {0}),
       {list(Float32, {-kInfinity, -kInfinity, 99, 99, kInfinity})}},
      {along(P::Scan, LogSumExp, {1}), {spoiled(noise(Float16, {5, 9}))}},
      {argsort(1, false), {some({3, 0})}},
  };
  for (const DType dtype : dtypes_in(kAnyType)) {
    if (dtype != Bool) {
      add_combine_cases(cases, dtype, Sum, false);
      add_combine_cases(cases, dtype, Prod, false);
    }
    if (!is_complex(dtype)) {
      for (const bool flag : {false, true}) {
        add_combine_cases(cases, dtype, Max, flag);
        add_combine_cases(cases, dtype, Min, flag);
        cases.push_back({argsort(0, flag), {special_values(dtype, true)}});
        cases.push_back({argsort(1, flag), {spoiled(whole(dtype, {2, 40, 2}))}});
      }
    }
  }
  return cases;
}

}  // namespace nanhunt::testing
