#include "harness.h"

namespace nanhunt::testing {
namespace {

using P = Primitive;

struct Window {
  Shape strides;
  Shape dilations;
  Shape low;
  Shape high;
  int64_t groups = 1;
};

// A convolution and both its gradients. Bad values go only where they cannot meet the padding.
void add_conv(Cases& cases, DType dtype, const Shape& input, const Shape& weight,
              const Window& window) {
  const auto node = [&](Primitive primitive, const Shape& shape) {
    return Node{.primitive = primitive,
                .shape = shape,
                .strides = window.strides,
                .low = window.low,
                .high = window.high,
                .dilations = window.dilations,
                .groups = window.groups};
  };
  const Tensor x = spoiled(whole(dtype, input));
  const Tensor w = whole(dtype, weight);
  cases.push_back({node(P::Conv, {}), {x, w}});
  const Body forward = body_of(cases.back());
  const Shape& output = forward.type(forward.outputs()[0]).shape;
  cases.push_back({node(P::ConvInputGrad, input), {spoiled(whole(dtype, output)), w}});
  cases.push_back({node(P::ConvWeightGrad, weight), {whole(dtype, output), x}});
}

void add_dot(Cases& cases, DType dtype, const Shape& left, const Shape& right) {
  // Where a complex product puts its NaN depends on the formula.
  const auto some = [&](const Shape& shape) {
    return is_complex(dtype) ? whole(dtype, shape) : spoiled(whole(dtype, shape));
  };
  cases.push_back({{.primitive = P::Dot}, {some(left), some(right)}});
}

}  // namespace

Cases product_cases() {
  Cases cases;
  for (const DType dtype : dtypes_in(kFloats | kComplexes | kIntegers)) {
    add_dot(cases, dtype, {7, 5}, {5, 9});
    add_dot(cases, dtype, {2, 3, 4, 5}, {2, 3, 5, 6});
  }
  add_dot(cases, Float32, {1, 9}, {9, 1});
  add_dot(cases, Float32, {9, 1}, {1, 8});
  add_dot(cases, Float32, {3, 0}, {0, 2});
  add_dot(cases, Float32, {0, 3}, {3, 2});
  add_dot(cases, Float32, {1100, 2}, {2, 19});
  add_dot(cases, Float32, {17, 3}, {3, 1100});
  add_dot(cases, Float32, {110, 101}, {101, 103});
  // A remainder in each tile of avx512_gemm.cpp.
  add_dot(cases, Float32, {65, 275}, {275, 83});
  add_dot(cases, Float32, {64, 64}, {64, 530});
  cases.push_back({{.primitive = P::Dot},
                   {whole(BFloat16, {4, 5}).broadcast_to({3, 4, 5}),
                    whole(BFloat16, {3, 1, 2}).broadcast_to({3, 5, 2})}});

  for (const DType dtype : dtypes_in(kFloats)) {
    add_conv(cases, dtype, {2, 4, 7, 6}, {6, 2, 3, 2}, {{2, 1}, {1, 2}, {1, 0}, {2, 1}, 2});
    add_conv(cases, dtype, {2, 3, 6, 7}, {3, 1, 3, 3}, {{1, 1}, {1, 1}, {1, 1}, {1, 1}, 3});
  }
  add_conv(cases, Float32, {3, 2, 9}, {4, 1, 3}, {{2}, {2}, {0}, {3}, 2});
  add_conv(cases, Float32, {3, 2, 500}, {2, 1, 3}, {{2}, {1}, {1}, {1}, 2});
  add_conv(cases, Float32, {2, 5, 4, 4}, {3, 5, 1, 1}, {{1, 1}, {1, 1}, {0, 0}, {0, 0}});
  add_conv(cases, Float32, {1, 2, 4, 5, 3}, {2, 2, 2, 3, 1},
           {{1, 3, 2}, {1, 1, 1}, {1, 0, 0}, {0, 1, 0}});
  add_conv(cases, Float32, {2, 70, 4, 4}, {3, 70, 3, 3}, {{1, 1}, {1, 1}, {1, 1}, {1, 1}});
  add_conv(cases, Float32, {3, 2, 25, 25}, {2, 2, 2, 2}, {{1, 1}, {1, 1}, {0, 1}, {1, 0}});
  add_conv(cases, Float32, {1, 2, 5}, {300, 2, 2}, {{1}, {1}, {0}, {0}});
  // Enough filters for implicit_gemm.cpp, in sizes that leave a remainder in each of its tiles.
  for (const DType dtype : {Float32, Float64}) {
    add_conv(cases, dtype, {2, 34, 3, 5}, {38, 17, 2, 3}, {{1, 1}, {1, 2}, {1, 1}, {0, 3}, 2});
  }
  add_conv(cases, Float32, {2, 1, 851}, {17, 1, 2}, {{2}, {1}, {1}, {0}});
  add_conv(cases, Float32, {1, 167, 6}, {67, 167, 5}, {{1}, {1}, {0}, {0}});
  // The first terms make every sum NaN, or all but the last, which the later terms still change.
  for (const int64_t spoiled_sites : {9, 8}) {
    const Tensor x = whole(Float32, {1, 200, 10});
    for (int64_t site = 0; site < spoiled_sites; ++site) {
      x.set(site, kNaN);
    }
    cases.push_back(
        {{.primitive = P::Conv, .strides = {1}, .low = {0}, .high = {0}, .dilations = {1}},
         {x, whole(Float32, {33, 200, 2})}});
  }
  add_conv(cases, Float32, {0, 2, 5}, {3, 2, 2}, {{1}, {1}, {0}, {0}});
  add_conv(cases, Float32, {1, 2, 2}, {3, 2, 4}, {{1}, {1}, {0}, {0}});
  return cases;
}

}  // namespace nanhunt::testing
