// Values worked out apart from the code. They pin the reference, and the functors that every
// backend shares with it.
#include <doctest/doctest.h>

#include <numbers>
#include <set>

#include "harness.h"

namespace nanhunt::testing {
namespace {

using P = Primitive;
using Values = std::vector<double>;
using std::numbers::ln2;
using std::numbers::pi;

constexpr double kInf = kInfinity;

// The primitives that `expect` and `complex_result` have been given.
std::set<P> covered;

void expect(const Node& node, const std::vector<Tensor>& args, const Values& values) {
  covered.insert(node.primitive);
  INFO(std::string(info(node.primitive).name));
  const Tensor result = evaluate(reference(), {node, args});
  CHECK(difference(result, tensor(result.dtype, result.shape(), values), {64, 1e-2}) == "");
}

void unary(P primitive, const Values& x, const Values& results, DType dtype = Float64) {
  expect({.primitive = primitive}, {list(dtype, x)}, results);
}

void binary(P primitive, const Values& x, const Values& y, const Values& results,
            DType dtype = Float64) {
  expect({.primitive = primitive}, {list(dtype, x), list(dtype, y)}, results);
}

void converts(const Values& x, DType to, const Values& results, bool saturate = false) {
  expect({.primitive = P::Convert, .dtype = to, .saturate = saturate}, {list(Float64, x)}, results);
}

Tensor matrix(int64_t rows, const Values& values) {
  return tensor(Float64, {rows, std::ssize(values) / rows}, values);
}

std::complex<double> complex_result(const Node& node, const std::vector<std::complex<double>>& xs) {
  covered.insert(node.primitive);
  std::vector<Tensor> args;
  for (const auto x : xs) {
    args.emplace_back(Tensor::zeros(Complex128, {})).set(0, x);
  }
  return evaluate(reference(), {node, args}).complex_at(0);
}

void check_unary_functions() {
  unary(P::Neg, {2, -kInf}, {-2, kInf});
  unary(P::Abs, {-2, -kInf, kNaN}, {2, kInf, kNaN});
  unary(P::Sign, {-3, 0, kInf, kNaN}, {-1, 0, 1, kNaN});
  unary(P::Floor, {-1.5, 1.5}, {-2, 1});
  unary(P::Ceil, {-1.5, 1.5}, {-1, 2});
  unary(P::Trunc, {-1.5, 1.5}, {-1, 1});
  unary(P::Round, {0.5, 1.5, -2.5}, {0, 2, -2});
  unary(P::Exp, {ln2, -kInf, 710}, {2, 0, kInf});
  unary(P::Exp, {88.73, 0}, {kInf, 1}, Float32);
  unary(P::Exp, {11.1}, {kInf}, Float16);
  unary(P::Expm1, {ln2, -kInf}, {1, -1});
  unary(P::Sinh, {ln2}, {0.75});
  unary(P::Cosh, {ln2}, {1.25});
  unary(P::Tanh, {ln2, -kInf}, {0.6, -1});
  unary(P::Asinh, {0.75}, {ln2});
  unary(P::Acosh, {1.25, 0.5}, {ln2, kNaN});
  unary(P::Atanh, {0.6, -1, 2}, {ln2, -kInf, kNaN});
  unary(P::Log, {2, 0, -1}, {ln2, -kInf, kNaN});
  unary(P::Log1p, {1, -1, -2}, {ln2, -kInf, kNaN});
  unary(P::Sqrt, {9, -1}, {3, kNaN});
  unary(P::Rsqrt, {4, 0, kInf, -1}, {0.5, kInf, 0, kNaN});
  unary(P::Cbrt, {-8}, {-2});
  unary(P::Sin, {pi / 6, kInf}, {0.5, kNaN});
  unary(P::Cos, {pi / 3}, {0.5});
  unary(P::Tan, {pi / 4}, {1});
  unary(P::Asin, {0.5, 1.01}, {pi / 6, kNaN});
  unary(P::Acos, {0.5, -1.01}, {pi / 3, kNaN});
  unary(P::Atan, {1, kInf}, {pi / 4, pi / 2});
  unary(P::Logistic, {ln2, -kInf, kInf}, {2.0 / 3, 0, 1});
  unary(P::Erf, {1, kInf}, {0.8427007929497149, 1});
  unary(P::Erfc, {1, -kInf}, {0.15729920705028513, 2});
  unary(P::Erfinv, {0, 0.5, -1, 1.5, kNaN}, {0, 0.4769362762044699, -kInf, kNaN, kNaN});
  unary(P::Erfinv, {std::erf(1e-5), std::erf(0.01), std::erf(-1.5)}, {1e-5, 0.01, -1.5});
  unary(P::Lgamma, {3, 0, -2}, {ln2, kInf, kInf});
  unary(P::Digamma, {1, 0.5}, {-std::numbers::egamma, -std::numbers::egamma - 2 * ln2});
  unary(P::Digamma, {-1.5, 0, -2, kInf}, {0.7031566406452432, -kInf, kNaN, kInf});
  unary(P::IsFinite, {1, -kInf, kNaN}, {1, 0, 0});
  unary(P::Signbit, {0.0, -0.0}, {0, 1});
}

void check_binary_functions() {
  binary(P::Add, {1, kInf}, {2, -kInf}, {3, kNaN});
  binary(P::Sub, {1, kInf}, {3, kInf}, {-2, kNaN});
  binary(P::Mul, {2, 0}, {3, kInf}, {6, kNaN});
  binary(P::Mul, {256}, {256}, {kInf}, Float16);
  binary(P::Div, {3, -1, 0, 1}, {2, 0, 0, kInf}, {1.5, -kInf, kNaN, 0});
  binary(P::Rem, {-7, 1, kInf}, {2, 0, 2}, {-1, kNaN, kNaN});
  binary(P::Pow, {2, -8, 0, kNaN, 1}, {3, 0.5, -1, 0, kNaN}, {8, kNaN, kInf, 1, 1});
  binary(P::Max, {1, kNaN, 1, -kInf}, {2, 1, kNaN, 0}, {2, kNaN, kNaN, 0});
  binary(P::Min, {1, kNaN, 1}, {2, 1, kNaN}, {1, kNaN, kNaN});
  const std::vector<Tensor> with_nan = {list(Float64, {kNaN, 1, 4}), list(Float64, {2, kNaN, 3})};
  expect({.primitive = P::Max, .ignore_nan = true}, with_nan, {2, 1, 4});
  expect({.primitive = P::Min, .ignore_nan = true}, with_nan, {2, 1, 3});
  binary(P::Atan2, {1, kInf}, {-1, kInf}, {3 * pi / 4, pi / 4});
  binary(P::Hypot, {3, kInf}, {4, kNaN}, {5, kInf});
  binary(P::Nextafter, {65504, kInf}, {kInf, 0}, {kInf, 65504}, Float16);
  const Values left = {1, 2, 3, kNaN};
  const Values right = {2, 2, 2, kNaN};
  binary(P::Eq, left, right, {0, 1, 0, 0});
  binary(P::Ne, left, right, {1, 0, 1, 1});
  binary(P::Lt, left, right, {1, 0, 0, 0});
  binary(P::Le, left, right, {1, 1, 0, 0});
  binary(P::Gt, left, right, {0, 0, 1, 0});
  binary(P::Ge, left, right, {0, 1, 1, 0});
}

void check_integers_and_complex_numbers() {
  binary(P::Add, {127}, {1}, {-128}, Int8);
  binary(P::Div, {-7, 7, -0x1p63}, {2, 0, -1}, {-3, 0, -0x1p63}, Int64);
  binary(P::Rem, {-7, 7}, {2, 0}, {-1, 0}, Int32);
  binary(P::Pow, {3, 2, -1, -1}, {4, -1, -3, -2}, {81, 0, -1, 1}, Int32);
  binary(P::Shl, {3, 1, 1}, {2, 8, -1}, {12, 0, 0}, Int8);
  binary(P::Shr, {-8, -8, 8}, {1, 100, 100}, {-4, -1, 0}, Int8);
  binary(P::Gt, {-1}, {1}, {1}, UInt64);
  binary(P::And, {6}, {3}, {2}, UInt8);
  binary(P::Or, {6}, {3}, {7}, UInt8);
  binary(P::Xor, {6}, {3}, {5}, UInt8);
  unary(P::Not, {5}, {250}, UInt8);
  unary(P::Not, {0, 1}, {1, 0}, Bool);
  CHECK(complex_result({.primitive = P::Mul}, {{1, 2}, {3, 4}}) == std::complex(-5.0, 10.0));
  CHECK(complex_result({.primitive = P::Div}, {{-5, 10}, {3, 4}}) == std::complex(1.0, 2.0));
  CHECK(complex_result({.primitive = P::Div}, {{2, 11}, {4, -3}}) == std::complex(-1.0, 2.0));
  CHECK(complex_result({.primitive = P::Abs}, {{3, 4}}) == 5.0);
  CHECK(complex_result({.primitive = P::Imag}, {{3, 4}}) == 4.0);
  CHECK(complex_result({.primitive = P::Real}, {{3, 4}}) == 3.0);
  const Case parts{{.primitive = P::Complex}, {list(Float64, {3}), list(Float64, {4})}};
  CHECK(evaluate(reference(), parts).complex_at(0) == std::complex(3.0, 4.0));
  covered.insert(P::Complex);
}

}  // namespace

TEST_CASE("every functor gives known values") {
  covered.clear();
  check_unary_functions();
  check_binary_functions();
  check_integers_and_complex_numbers();
  for (const PrimitiveInfo& row : all_primitives()) {
    INFO(std::string(row.name), " has no line in known_values_test.cpp");
    CHECK((!has_functor(row) || covered.contains(row.primitive)));
  }
}

TEST_CASE("known conversions") {
  converts({65520, 1e-8}, Float16, {kInf, 0});
  converts({465, kInf}, Float8E4M3, {kNaN, kNaN});
  converts({-1.9, kNaN, 3e9}, Int32, {-1, -0x1p31, -0x1p31});
  converts({257, -1, kNaN}, UInt8, {1, 255, 0});
  converts({kNaN, 300, -kInf}, Int8, {0, 127, -128}, true);
  converts({kNaN, 0, 0.1}, Bool, {1, 0, 1});
}

TEST_CASE("known results of moves and axes") {
  const Tensor x = matrix(2, {1, 5, 3, 4, 2, 6});
  const Tensor index = list(Int64, {-1, 2});
  expect({.primitive = P::View, .shape = {3}, .strides = {-2}, .offset = 5}, {x}, {6, 4, 5});
  expect({.primitive = P::Fold, .shape = {4}, .strides = {1, 1}}, {x}, {1, 9, 5, 6});
  expect({.primitive = P::Bitcast, .dtype = Int32}, {list(Float32, {1})}, {0x3f800000});
  expect({.primitive = P::Concat, .axes = {1}}, {matrix(2, {1, 2}), matrix(2, {3, 4})},
         {1, 3, 2, 4});
  expect({.primitive = P::Pad, .low = {1}, .high = {2}}, {index, tensor(Int64, {}, {9})},
         {9, -1, 2, 9, 9});
  expect({.primitive = P::Gather, .value = 7, .out_of_range = OutOfRange::Fill, .wrap = true},
         {x, index}, {4, 2, 6, 7, 7, 7});
  expect({.primitive = P::Scatter, .combine = Combine::Sum, .out_of_range = OutOfRange::Clamp},
         {x, matrix(2, {10, 20}), index}, {11, 15, 13, 24, 22, 26});
  expect({.primitive = P::Nonzero, .shape = {2}}, {list(Bool, {0, 1, 0, 1})}, {1, 3});
  expect({.primitive = P::Reduce, .axes = {0}, .combine = Combine::Prod}, {x}, {4, 10, 18});
  expect({.primitive = P::Reduce, .axes = {0}, .combine = Combine::Max}, {list(Float32, {})},
         {-kInf});
  expect({.primitive = P::ArgReduce, .axes = {1}, .combine = Combine::Max},
         {matrix(2, {1, 3, 3, 9, 0, kNaN})}, {1, 2});
  expect({.primitive = P::Scan, .axes = {1}, .combine = Combine::Sum}, {x}, {1, 6, 9, 4, 6, 12});
  expect({.primitive = P::Scan, .axes = {0}, .combine = Combine::LogSumExp},
         {list(Float64, {-kInf, 0, 0})}, {-kInf, 0, ln2});
  expect({.primitive = P::Argsort, .axes = {0}, .descending = true},
         {list(Float64, {1, kNaN, 2, 1})}, {1, 2, 0, 3});
}

TEST_CASE("known results of products, matrices and sequences") {
  expect({.primitive = P::Dot}, {matrix(2, {1, 2, 3, 4}), matrix(2, {5, 6})}, {17, 39});
  const Tensor signal = tensor(Float64, {1, 1, 4}, {1, 2, 3, 4});
  const Tensor pair = tensor(Float64, {1, 1, 2}, {1, 10});
  const auto conv = [](P primitive, Shape shape) {
    return Node{.primitive = primitive,
                .shape = std::move(shape),
                .strides = {2},
                .low = {1},
                .high = {0},
                .dilations = {1}};
  };
  expect(conv(P::Conv, {}), {signal, pair}, {10, 32});
  expect(conv(P::ConvInputGrad, {1, 1, 4}), {pair, pair}, {10, 10, 100, 0});
  expect(conv(P::ConvWeightGrad, {1, 1, 2}), {pair, signal}, {20, 31});

  expect({.primitive = P::Cholesky}, {matrix(2, {4, 99, 2, 10})}, {2, 0, 1, 3});
  expect({.primitive = P::Cholesky}, {matrix(2, {1, 2, 2, 1})}, {1, 0, 2, kNaN});
  expect({.primitive = P::TriangularSolve, .upper = true},
         {matrix(2, {2, 1, 99, 4}), matrix(2, {5, 12})}, {1, 3});
  expect({.primitive = P::Lu}, {matrix(2, {1, 3, 2, 4})}, {2, 4, 0.5, 1, 1, 1});
  expect({.primitive = P::Qr}, {matrix(2, {3, 4})}, {-0.6, -0.8, -5});
  expect({.primitive = P::Eigh}, {matrix(2, {34, 0, 12, 41})}, {0.8, 0.6, -0.6, 0.8, 25, 50});
  expect({.primitive = P::Svd}, {matrix(2, {0, -2, 3, 0})}, {0, 1, 1, 0, 1, 0, 0, -1, 3, 2});

  // Of the four equally likely paths, "a-", "-a" and "aa" spell the target.
  const std::vector<Tensor> ctc = {tensor(Float64, {1, 2, 2}, Values(4, -ln2)),
                                   tensor(Int64, {1, 1}, {1}), list(Int64, {2}), list(Int64, {1})};
  expect({.primitive = P::CtcLoss}, ctc, {-std::log(0.75)});
  expect({.primitive = P::CtcLossGrad}, ctc, {-1.0 / 3, -2.0 / 3, -1.0 / 3, -2.0 / 3});
  expect({.primitive = P::CtcLoss}, {ctc[0], tensor(Int64, {1, 2}, {1, 1}), ctc[2], ctc[2]},
         {kInf});

  const Tensor spectrum =
      evaluate(reference(), {{.primitive = P::Fft}, {list(Complex64, {1, 2, 3, 4})}});
  CHECK(spectrum.complex_at(0) == 10.0);
  CHECK(spectrum.complex_at(1) == std::complex(-2.0, 2.0));
}

}  // namespace nanhunt::testing
