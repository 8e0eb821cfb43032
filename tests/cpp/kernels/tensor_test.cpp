#include <doctest/doctest.h>

#include <numeric>
#include <random>

#include "harness.h"
#include "tensor/error.h"

namespace nanhunt::testing {
namespace {

// Decodes a pattern by the definition of the format.
double decode(uint32_t bits, int exponent_bits, int fraction_bits) {
  const int exponent = static_cast<int>(bits >> fraction_bits);
  const double fraction = std::ldexp(bits & ((1U << fraction_bits) - 1), -fraction_bits);
  const int bias = (1 << (exponent_bits - 1)) - 1;
  return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
}

// Each finite value, the midpoint above it, and the doubles on both sides of that midpoint.
template <typename Narrow>
void check_every_pattern(DType dtype, int exponent_bits, int fraction_bits) {
  std::vector<double> probes;
  int wrong = 0;
  for (uint32_t bits = 0; bits < Narrow::kOverflow; ++bits) {
    const double value = decode(bits, exponent_bits, fraction_bits);
    const double middle = (value + decode(bits + 1, exponent_bits, fraction_bits)) / 2;
    const std::vector<std::pair<double, uint32_t>> roundings = {
        {-value, bits | Narrow::kSign},
        {std::nextafter(middle, 0), bits},
        {middle, bits + bits % 2},
        {std::nextafter(middle, kInfinity), bits + 1}};
    for (const auto& [probe, expected] : roundings) {
      wrong += Narrow(probe).bits == expected ? 0 : 1;
      probes.push_back(probe);
    }
    wrong += static_cast<double>(Narrow(value)) == value ? 0 : 1;
  }
  CHECK(wrong == 0);
  CHECK(decode(Narrow::kOverflow - 1, exponent_bits, fraction_bits) == info(dtype).largest);
  CHECK(decode(1, exponent_bits, fraction_bits) == info(dtype).smallest);

  // The CPU backend has conversions of its own.
  const Tensor patterns = Tensor::zeros(dtype, {2 * Narrow::kSign});
  for (int64_t i = 0; i < patterns.size(); ++i) {
    patterns.data<Narrow>()[i].bits = i;
  }
  const Cases conversions = {
      {{.primitive = Primitive::Convert, .dtype = dtype}, {list(DType::Float64, probes)}},
      {{.primitive = Primitive::Convert, .dtype = dtype}, {list(DType::Float32, probes)}},
      {{.primitive = Primitive::Convert, .dtype = DType::Float32}, {patterns}}};
  for (const Case& each : conversions) {
    CHECK(difference(evaluate(cpu(1), each), evaluate(reference(), each)) == "");
  }
  CHECK(cpu(1).scan(patterns) == count_bad(patterns));
}

std::vector<int64_t> positions_of(const Layout& layout) {
  std::vector<int64_t> positions;
  for_each_position(layout, [&](int64_t position) { positions.push_back(position); });
  return positions;
}

Layout random_layout(std::mt19937& random, int64_t largest_stride) {
  Layout layout;
  for (size_t axis = random() % 4; axis > 0; --axis) {
    const int64_t length = 1 + static_cast<int64_t>(random() % 4);
    const int64_t stride =
        static_cast<int64_t>(random() % (2 * largest_stride + 1)) - largest_stride;
    layout.shape.push_back(length);
    layout.strides.push_back(stride);
    layout.offset += stride < 0 ? -stride * (length - 1) : 0;
  }
  layout.offset += static_cast<int64_t>(random() % 3);
  return layout;
}

}  // namespace

TEST_CASE("narrow floats round every pattern to nearest even") {
  check_every_pattern<nanhunt::Float16>(DType::Float16, 5, 10);
  check_every_pattern<nanhunt::BFloat16>(DType::BFloat16, 8, 7);
  check_every_pattern<nanhunt::Float8E4M3>(DType::Float8E4M3, 4, 3);
  check_every_pattern<nanhunt::Float8E5M2>(DType::Float8E5M2, 5, 2);
  CHECK(round_to(DType::Float8E5M2, -kInfinity) == -kInfinity);
  CHECK(std::isnan(round_to(DType::Float8E4M3, kInfinity)));
  CHECK(std::isnan(round_to(DType::BFloat16, kNaN)));
}

TEST_CASE("a layout's queries agree with its list of positions") {
  std::mt19937 random(1);
  for (int round = 0; round < 3000; ++round) {
    const Layout layout = random_layout(random, 4);
    const std::vector<int64_t> positions = positions_of(layout);
    std::vector<int64_t> in_order(layout.size());
    std::iota(in_order.begin(), in_order.end(), layout.offset);
    const int64_t highest = std::ranges::max(positions);
    CHECK(positions.back() == layout.locate(layout.size() - 1));
    CHECK(layout.is_row_major() == (positions == in_order));
    CHECK(layout.is_dense() == std::ranges::is_permutation(positions, in_order));
    CHECK((layout.fits(highest + 1) && !layout.fits(highest)));
  }
}

TEST_CASE("a composed layout addresses what its two parts do") {
  std::mt19937 random(2);
  int composed_count = 0;
  for (int round = 0; round < 20000; ++round) {
    const Layout base = random_layout(random, 9);
    const Layout view = random_layout(random, 6);
    if (const auto composed = view.fits(base.size()) ? base.compose(view) : std::nullopt) {
      std::vector<int64_t> expected = positions_of(view);
      for (int64_t& position : expected) {
        position = base.locate(position);
      }
      CHECK(positions_of(*composed) == expected);
      ++composed_count;
    }
  }
  CHECK(composed_count > 1000);
  const Layout transposed{{3, 2}, {1, 3}};
  CHECK(transposed.compose({{2, 3}, {1, 2}}) == Layout::row_major({2, 3}));
  CHECK(!transposed.compose(Layout::row_major({6})));
}

TEST_CASE("shapes beyond the limits are refused") {
  CHECK_THROWS_AS(validate_shape({-1}), Error);
  CHECK_THROWS_AS(validate_shape({0, INT64_MAX}), Error);
  CHECK_THROWS_AS(validate_shape(Shape(kMaxRank + 1, 1)), Error);
  CHECK(!Layout{{3}, {INT64_MAX}}.fits(10));
}

}  // namespace nanhunt::testing
