#include "harness.h"

namespace nanhunt::testing {
namespace {

using P = Primitive;

constexpr Tolerance kFactors{100, 1};

// Noise with a growing diagonal: positive definite, and with well separated eigenvalues.
Tensor dominant(DType dtype, int64_t batch, int64_t size) {
  Tensor matrices = noise(dtype, {batch, size, size});
  for (int64_t row = 0; row < batch * size; ++row) {
    matrices.set(row * size + row % size, static_cast<double>(size + 3 * (row % size)));
  }
  return matrices;
}

Tensor with(Tensor tensor, int64_t position, double value) {
  tensor.set(position, value);
  return tensor;
}

void add_factor_cases(Cases& cases, DType dtype) {
  for (const P primitive : {P::Cholesky, P::Lu, P::Qr, P::Eigh, P::Svd}) {
    const Node node{.primitive = primitive};
    cases.push_back({node, {dominant(dtype, 3, 5)}, kFactors});
    cases.push_back({node, {dominant(dtype, 1, 1)}, kFactors});
    cases.push_back({node, {dominant(dtype, 2, 0)}});
    cases.push_back({node, {dominant(dtype, 0, 2)}});
    // Below the diagonal, and above it, where some do not look.
    cases.push_back({node, {with(dominant(dtype, 2, 4), 9, kNaN)}, kFactors});
    cases.push_back({node, {with(dominant(dtype, 2, 4), 2, kNaN)}, kFactors});
    // Which parts of a complex quotient an infinity spoils depends on the formula.
    if (primitive != P::Cholesky || !is_complex(dtype)) {
      cases.push_back({node, {with(dominant(dtype, 2, 4), 9, kInfinity)}, kFactors});
    }
  }
  for (const P primitive : {P::Lu, P::Qr, P::Svd}) {
    cases.push_back({{.primitive = primitive}, {noise(dtype, {2, 6, 3})}, kFactors});
    cases.push_back({{.primitive = primitive}, {noise(dtype, {3, 7})}, kFactors});
    cases.push_back({{.primitive = primitive}, {spoiled(noise(dtype, {2, 5}))}});
    cases.push_back({{.primitive = primitive, .full = true}, {noise(dtype, {3, 0})}});
    cases.push_back({{.primitive = primitive, .full = true}, {noise(dtype, {0, 3})}});
  }
  cases.push_back({{.primitive = P::Qr, .full = true}, {noise(dtype, {5, 2})}, kFactors});
  cases.push_back({{.primitive = P::Svd, .full = true}, {noise(dtype, {4, 3})}, kFactors});
  cases.push_back(
      {{.primitive = P::Cholesky}, {with(dominant(dtype, 1, 150), 90 * 151, -1)}, kFactors});
  cases.push_back({{.primitive = P::Cholesky}, {tensor(dtype, {2, 2}, {1, 1, 1, 1})}});
  cases.push_back(
      {{.primitive = P::Lu}, {tensor(dtype, {3, 3}, {1, 2, 3, 2, 4, 6, 4, 8, 1})}, kFactors});
}

void add_solve_cases(Cases& cases, DType dtype) {
  for (const bool upper : {false, true}) {
    for (const bool unit : {false, true}) {
      const Node node{.primitive = P::TriangularSolve, .upper = upper, .unit_diagonal = unit};
      const Tensor unread = with(dominant(dtype, 2, 5), upper ? 5 : 1, kNaN);
      cases.push_back({node, {unread, noise(dtype, {2, 5, 3})}, kFactors});
    }
  }
  cases.push_back(
      {{.primitive = P::TriangularSolve}, {dominant(dtype, 1, 3), noise(dtype, {1, 3, 0})}});
}

Tensor integers(const std::vector<double>& values) {
  return list(Int64, values);
}

void add_ctc_cases(Cases& cases, P primitive) {
  const Node node{.primitive = primitive};
  const Tensor labels = tensor(Int32, {3, 3}, {1, 2, 1, 2, 2, 99, 3, 1, 1});
  const auto add = [&](const Tensor& scores, const Tensor& frames, const Tensor& lengths) {
    cases.push_back({node, {scores, labels, frames, lengths}, {16, 1}});
  };
  for (const DType dtype : dtypes_in(kFloats)) {
    add(noise(dtype, {3, 7, 4}), integers({7, 5, 6}), integers({3, 2, 3}));
  }
  const auto scores = [] { return noise(Float32, {3, 7, 4}); };
  add(scores(), integers({3, 2, 3}), integers({3, 2, 3}));  // Repeats need a frame between them.
  add(scores(), integers({0, 0, 4}), integers({0, 1, 0}));
  add(with(scores(), 5, -kInfinity), integers({7, 7, 7}), integers({3, 2, 3}));
  add(with(scores(), 5, kNaN), integers({7, 7, 7}), integers({3, 2, 3}));
  add(scores(), integers({7, 7, 7}), integers({3, 3, 3}));
  add(scores(), integers({7, 8, 7}), integers({1, 1, 1}));
  add(scores(), integers({7, 7, 7}), integers({1, -1, 1}));
  cases.push_back({{.primitive = primitive, .blank = 3},
                   {scores(), whole(UInt8, {3, 2}, 0, 2), integers({7, 7, 2}), integers({2, 2, 1})},
                   {16, 1}});
}

}  // namespace

Cases matrix_cases() {
  Cases cases = {{{.primitive = P::TriangularSolve},
                  {tensor(Float32, {2, 2}, {1, 0, 1, 0}), tensor(Float32, {2, 2}, {1, 1, 1, 2})}}};
  for (const DType dtype : {Float32, Float64, Complex64, Complex128}) {
    add_factor_cases(cases, dtype);
    add_solve_cases(cases, dtype);
  }
  return cases;
}

Cases sequence_cases() {
  Cases cases;
  add_ctc_cases(cases, P::CtcLoss);
  add_ctc_cases(cases, P::CtcLossGrad);
  for (const DType dtype : dtypes_in(kComplexes)) {
    for (const int64_t length : {0, 1, 2, 3, 12, 64, 101}) {
      cases.push_back({{.primitive = P::Fft}, {noise(dtype, {length})}, {16, 10}});
      cases.push_back(
          {{.primitive = P::Fft, .inverse = true}, {spoiled(noise(dtype, {5, length}))}, {16, 10}});
    }
  }
  return cases;
}

}  // namespace nanhunt::testing
