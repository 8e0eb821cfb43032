#include "harness.h"

namespace nanhunt::testing {
namespace {

using P = Primitive;

Node view(Shape shape, Shape strides, int64_t offset = 0, Primitive primitive = P::View) {
  return {.primitive = primitive,
          .shape = std::move(shape),
          .strides = std::move(strides),
          .offset = offset};
}
Node fold(Shape shape, Shape strides, int64_t offset = 0) {
  return view(std::move(shape), std::move(strides), offset, P::Fold);
}
Node bitcast(DType dtype, Shape shape) {
  return {.primitive = P::Bitcast, .dtype = dtype, .shape = std::move(shape)};
}
Node concat(int64_t axis) {
  return {.primitive = P::Concat, .axes = {axis}};
}
Node pad(Shape low, Shape high) {
  return {.primitive = P::Pad, .low = std::move(low), .high = std::move(high)};
}
Node gather(OutOfRange policy, bool wrap = false) {
  return {.primitive = P::Gather, .value = kNaN, .out_of_range = policy, .wrap = wrap};
}
Node scatter(Combine combine, OutOfRange policy = Raise, bool wrap = false) {
  return {.primitive = P::Scatter, .combine = combine, .out_of_range = policy, .wrap = wrap};
}
Node nonzero(int64_t size) {
  return {.primitive = P::Nonzero, .shape = {size}};
}

Cases typed_cases(DType dtype) {
  const auto some = [&](const Shape& shape) { return spoiled(whole(dtype, shape)); };
  const Tensor rows = whole(Int32, {6}, 0, 3);
  Cases cases = {
      {view({6, 4}, {4, 1}), {some({2, 3, 4})}},
      {view({4, 2, 3}, {1, 12, 4}), {some({2, 3, 4})}},
      {view({5, 2, 3}, {0, 4, -1}, 7), {some({4, 4})}},
      {view({4, 3}, {2, 1}), {some({3, 3})}},
      {view({}, {}, 5), {some({2, 3})}},
      {view({0, 2}, {2, 1}), {some({2})}},
      {concat(1), {some({2, 3}), some({2, 0}), some({2, 1})}},
      {pad({1, 0, 2}, {0, 3, 1}), {some({2, 3, 4}), some({})}},
      {gather(Fill), {some({4, 5}), whole(Int8, {3, 3}, -2, 5)}},
      {gather(Raise), {some({4, 5}), rows, whole(UInt8, {2, 1}, 0, 4)}},
      {scatter(Set), {some({4, 5}), some({6, 5}), rows}},
  };
  if (dtype != Bool) {
    cases.push_back({fold({9}, {2, 1}), {some({4, 3})}});
    cases.push_back({fold({4, 4}, {-5}, 15), {some({3})}});
    cases.push_back({scatter(Sum), {some({4, 5}), some({6, 1}), rows}});
    cases.push_back({scatter(Prod), {whole(dtype, {4}), whole(dtype, {6}), rows}});
  }
  if (!is_complex(dtype)) {
    cases.push_back({scatter(Max), {some({4}), some({6}), rows}});
    cases.push_back({scatter(Min), {some({4, 2}), some({}), rows}});
  }
  return cases;
}

}  // namespace

Cases move_cases() {
  const auto some = [](const Shape& shape) { return spoiled(whole(Float32, shape)); };
  const Tensor wild = list(Int64, {0, -1, 3, 4, -4, -5, 9e18, -9e18});
  Cases cases = {
      {view({2, 96, 60}, {5760, 1, 96}), {some({2, 60, 96})}},
      {fold({2, 3}, {1, 3}), {some({3, 2})}},
      {fold({2}, {0, 1}), {some({1500, 2})}},
      {fold({3}, {1}), {some({0})}},
      {fold({600}, {1, 1}), {some({260, 270})}},
      {bitcast(Int32, {3, 2}), {some({2, 3})}},
      {bitcast(UInt8, {24}), {some({2, 3})}},
      {bitcast(Complex64, {3}), {some({3, 2})}},
      {bitcast(Int8, {4}), {whole(Bool, {4})}},
      {bitcast(Bool, {8}), {whole(Int16, {4})}},
      {concat(0), {some({70, 1000}), some({1, 1000})}},
      {pad({2, 1}, {1, 0}), {some({0, 3}), some({})}},
      {pad({0}, {0}), {some({3}), some({})}},
      {gather(Raise), {some({4}), wild}},
      {gather(Raise), {some({4}), list(Int64, {-1})}},
      {gather(Raise), {some({4, 0}), wild}},
      {gather(Raise), {some({0, 2}), list(Int64, {})}},
      {gather(Raise, true), {some({4, 2}), list(Int64, {-1, -4, 3})}},
      {gather(Raise), {some({4, 2}), tensor(Int64, {}, {2})}},
      {gather(Raise), {some({50, 3, 11}), whole(Int64, {2500}, 0, 49)}},
      {gather(Raise), {some({50}), whole(Int64, {70000}, 0, 50)}},
      {gather(Clamp), {some({4, 2}), wild}},
      {gather(Clamp, true), {some({4, 2}), wild}},
      {gather(Fill, true), {some({4, 4}), wild, whole(Int16, {5, 1}, -6, 6)}},
      {gather(Fill), {some({0, 2}), wild}},
      {scatter(Set), {some({4}), some({}), wild}},
      {scatter(Sum), {some({4, 0}), some({}), wild}},
      {scatter(Sum), {some({4, 2}), some({0, 2}), list(Int64, {})}},
      {scatter(Set, Drop), {some({4, 2}), some({8, 2}), wild}},
      {scatter(Sum, Drop, true), {some({4, 4}), some({8}), wild, wild}},
      {scatter(Sum, Clamp), {some({4, 2}), some({8, 2}), wild}},
      {scatter(Sum), {some({5, 1100}), some({7, 1100}), whole(Int64, {7}, 0, 4)}},
      {scatter(Sum), {some({90}), some({3000}), whole(Int64, {3000}, 0, 89)}},
      {nonzero(3), {tensor(Bool, {2, 3}, {0, 1, 1, 0, 0, 1})}},
      {nonzero(0), {list(Bool, {0, 0})}},
      {nonzero(0), {list(Bool, {0, 1})}},
      {nonzero(2), {list(Bool, {0, 1})}},
  };
  for (const DType dtype : dtypes_in(kAnyType)) {
    std::ranges::move(typed_cases(dtype), std::back_inserter(cases));
  }
  return cases;
}

}  // namespace nanhunt::testing
