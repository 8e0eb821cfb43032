#include <doctest/doctest.h>

#include "graph/body.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

using enum DType;

using P = Primitive;

TensorType floats(Shape shape) {
  return {Float32, std::move(shape)};
}
TensorType integers(Shape shape) {
  return {Int64, std::move(shape)};
}

void refuses(const Node& node, const std::vector<TensorType>& args, const char* reason) {
  CHECK_THROWS_WITH_AS(infer_type(node, args), doctest::Contains(reason), Error);
}

Node conv(P primitive, int64_t stride, int64_t groups, Shape shape = {}) {
  return {.primitive = primitive,
          .shape = std::move(shape),
          .strides = {stride},
          .low = {0},
          .high = {0},
          .dilations = {1},
          .groups = groups};
}

}  // namespace

TEST_CASE("malformed element nodes are refused") {
  refuses({.primitive = P::Add}, {floats({2})}, "1 arguments");
  refuses({.primitive = P::Add}, {floats({2}), integers({2})}, "mixes");
  refuses({.primitive = P::Add}, {floats({2}), floats({3})}, "do not broadcast");
  refuses({.primitive = P::Exp}, {integers({2})}, "cannot take int64");
  refuses({.primitive = P::Select}, {floats({}), floats({}), floats({})}, "cannot take float32");
  refuses({.primitive = P::Complex}, {{DType::Float16, {}}, {DType::Float16, {}}}, "parts");
  refuses({.primitive = P::Iota}, {}, "size");
  refuses({.primitive = P::Constant, .shape = {-1}}, {}, "negative");
}

TEST_CASE("moves that would leave their memory are refused") {
  const TensorType x = floats({2, 3});
  refuses({.primitive = P::View, .shape = {4}, .strides = {2}}, {x}, "outside");
  refuses({.primitive = P::View, .shape = {2}, .strides = {-1}}, {x}, "outside");
  refuses({.primitive = P::View, .shape = {2}}, {x}, "outside");
  refuses({.primitive = P::Fold, .shape = {5}, .strides = {3, 1}}, {x}, "outside");
  refuses({.primitive = P::Bitcast, .dtype = Int64, .shape = {6}}, {x}, "bytes");
  refuses({.primitive = P::Concat, .axes = {0}}, {x, floats({2, 4})}, "another axis");
  refuses({.primitive = P::Pad, .low = {0, -1}, .high = {0, 0}}, {x, floats({})}, "holds -1");
  refuses({.primitive = P::Pad, .low = {0, 0}, .high = {0, 0}}, {x, x}, "no scalar");
  refuses({.primitive = P::Gather}, {x, x}, "an index is float32");
  refuses({.primitive = P::Gather}, {floats({}), integers({})}, "more indexes");
  refuses({.primitive = P::Gather, .out_of_range = OutOfRange::Clamp}, {floats({0}), integers({})},
          "empty axis");
  refuses({.primitive = P::Scatter}, {x, floats({2, 3}), integers({1})}, "do not fit");
}

TEST_CASE("malformed reductions and products are refused") {
  const TensorType x = floats({2, 3});
  refuses({.primitive = P::Reduce, .axes = {2}}, {x}, "axis 2");
  refuses({.primitive = P::Reduce, .axes = {1, 1}}, {x}, "repeated");
  refuses({.primitive = P::Reduce, .combine = Combine::Set}, {x}, "combine");
  refuses({.primitive = P::Reduce, .combine = Combine::Max}, {{Complex64, {}}}, "combine");
  refuses({.primitive = P::ArgReduce, .axes = {0}, .combine = Combine::Max}, {floats({0})},
          "empty");
  refuses({.primitive = P::Scan}, {x}, "one axis");
  refuses({.primitive = P::Dot}, {x, x}, "cannot multiply");
  const TensorType image = floats({1, 4, 5});
  refuses(conv(P::Conv, 0, 1), {image, floats({2, 4, 3})}, "'strides' holds 0");
  refuses(conv(P::Conv, 1, 2), {image, floats({3, 2, 3})}, "groups");
  refuses(conv(P::ConvWeightGrad, 1, 1, {2, 4, 3}), {floats({1, 2, 4}), image}, "gradient's shape");
}

TEST_CASE("malformed matrix and sequence nodes are refused") {
  refuses({.primitive = P::Cholesky}, {floats({2, 3})}, "not square");
  refuses({.primitive = P::Svd}, {floats({2})}, "no matrix");
  refuses({.primitive = P::Lu}, {{DType::Float16, {2, 2}}}, "float16");
  refuses({.primitive = P::TriangularSolve}, {floats({2, 2}), floats({3, 1})}, "cannot solve");
  refuses({.primitive = P::Fft}, {{Complex64, {}}}, "an axis");
  const TensorType scores = floats({2, 5, 3});
  const TensorType lengths = integers({2});
  refuses({.primitive = P::CtcLoss, .blank = 3}, {scores, integers({2, 1}), lengths, lengths},
          "no class");
  refuses({.primitive = P::CtcLoss}, {scores, integers({3, 1}), lengths, lengths}, "batch");
}

TEST_CASE("a body reads only slots that exist") {
  Body body({floats({})});
  CHECK_THROWS_AS(body.add({.primitive = P::Neg, .args = {1}}), Error);
  CHECK_THROWS_AS(body.add_output(1), Error);
}

}  // namespace nanhunt
