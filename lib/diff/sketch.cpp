#include "diff/sketch.h"

#include "compare/rounding.h"
#include "diff/signature.h"
#include "tensor/simd.h"
#include "tensor/thread_pool.h"

namespace nanhunt {
namespace {

// No round number, at which rounding could put an element on either side.
constexpr double kLargestOrdinary = 7919.37;
constexpr int64_t kChunk = 1024;
constexpr int64_t kLanes = 8;

// Of either sign, and between 0.5 and 1.5 in size.
double weight_from(uint64_t seed) {
  const uint64_t bits = mixed(seed, 1);
  return (static_cast<double>(bits >> 11) * 0x1p-53 + 0.5) * ((bits & 1) == 0 ? 1 : -1);
}

using Weights = std::array<std::array<double, kChunk>, Sketch::kProjections>;

const Weights& weights_in_chunk() {
  static const Weights weights = [] {
    Weights table;
    uint64_t seed = 0;
    for (auto& row : table) {
      std::ranges::generate(row, [&] { return weight_from(seed++); });
    }
    return table;
  }();
  return weights;
}

// `count` is a multiple of the lanes.
NANHUNT_SIMD Sketch::Sums sums_of(const double* values, int64_t count, const Weights& weights) {
  using Lanes = double __attribute__((vector_size(kLanes * sizeof(double)), aligned(8), may_alias));
  Lanes plain{};
  Lanes squares{};
  Lanes first{};
  Lanes second{};
  Lanes third{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Lanes x = *reinterpret_cast<const Lanes*>(values + i);
    plain += x;
    squares += x * x;
    first += x * *reinterpret_cast<const Lanes*>(&weights[0][i]);
    second += x * *reinterpret_cast<const Lanes*>(&weights[1][i]);
    third += x * *reinterpret_cast<const Lanes*>(&weights[2][i]);
  }
  Sketch::Sums sums;
  for (int64_t lane = 0; lane < kLanes; ++lane) {
    sums.plain += plain[lane];
    sums.squares += squares[lane];
    sums.projections[0] += first[lane];
    sums.projections[1] += second[lane];
    sums.projections[2] += third[lane];
  }
  return sums;
}

// With a `chunk`, the projections get that chunk's own weights.
void accumulate(Sketch::Sums& total, const Sketch::Sums& part, std::optional<uint64_t> chunk) {
  total.plain += part.plain;
  total.squares += part.squares;
  for (size_t i = 0; i < Sketch::kProjections; ++i) {
    total.projections[i] += part.projections[i] * (chunk ? weight_from(mixed(*chunk, i)) : 1);
  }
}

double compressed(double value) {
  constexpr double kForInf = 1000;  // Above the logarithm of any double.
  return std::isnan(value) ? 2 * kForInf
                           : std::copysign(std::min(std::log(std::fabs(value)), kForInf), value);
}

void add_chunk(Sketch& sketch, const double* values, int64_t count, int64_t chunk) {
  const Weights& weights = weights_in_chunk();
  if (count % kLanes == 0) {
    const Sketch::Sums sums = sums_of(values, count, weights);
    if (sums.squares <= kLargestOrdinary * kLargestOrdinary) {
      accumulate(sketch.ordinary, sums, chunk);
      return;
    }
  }
  std::array<double, kChunk> ordinary;
  std::array<double, kChunk> huge;
  const int64_t padded = divide_up(count, kLanes) * kLanes;
  for (int64_t i = 0; i < padded; ++i) {
    const double value = i < count ? values[i] : 0;
    const bool is_ordinary = std::fabs(value) <= kLargestOrdinary;
    ordinary[i] = is_ordinary ? value : 0;
    // A mask repeats one value.
    huge[i] = is_ordinary ? 0 : i > 0 && value == values[i - 1] ? huge[i - 1] : compressed(value);
  }
  accumulate(sketch.ordinary, sums_of(ordinary.data(), padded, weights), chunk);
  accumulate(sketch.huge, sums_of(huge.data(), padded, weights), chunk);
}

double distance_between(const Sketch::Sums& first, const Sketch::Sums& second) {
  const double norm = std::sqrt(std::max(first.squares, second.squares));
  double gap = std::fabs(std::sqrt(first.squares) - std::sqrt(second.squares));
  for (size_t i = 0; i < Sketch::kProjections; ++i) {
    gap = std::max(gap, std::fabs(first.projections[i] - second.projections[i]));
  }
  return norm == 0 ? 0 : gap / norm;
}

}  // namespace

double Sketch::key_scale() const {
  return 2 * (std::sqrt(ordinary.squares) + std::sqrt(huge.squares));
}

bool Sketch::is_uniform() const {
  constexpr double kNearlyAll = 1 - 1e-12;
  const double plain = ordinary.plain + huge.plain;
  return plain * plain >=
         kNearlyAll * static_cast<double>(size) * (ordinary.squares + huge.squares);
}

Tensor packed_copy(Backend& cpu, const Tensor& tensor) {
  Tensor packed = cpu.allocate(tensor.dtype, tensor.shape());
  cpu.copy(tensor, packed);
  return packed;
}

Sketch sketch_of(Backend& cpu, const Tensor& tensor) {
  Tensor wide = cpu.convert(as_real(tensor), DType::Float64);
  if (!wide.layout.is_row_major()) {
    wide = packed_copy(cpu, wide);
  }
  const int64_t size = wide.size();
  std::vector<Sketch> parts(divide_up(size, kTaskElements));
  host_threads().split(size, 1, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kChunk) {
      add_chunk(parts[begin / kTaskElements], wide.data<double>() + at, std::min(kChunk, end - at),
                at / kChunk);
    }
  });
  Sketch sketch{size, is_inexact(tensor.dtype), {}, {}};
  for (const Sketch& part : parts) {
    accumulate(sketch.ordinary, part.ordinary, std::nullopt);
    accumulate(sketch.huge, part.huge, std::nullopt);
  }
  return sketch;
}

double distance(const Sketch& first, const Sketch& second) {
  if (first.size != second.size) {
    return HUGE_VAL;
  }
  return std::max(distance_between(first.ordinary, second.ordinary),
                  distance_between(first.huge, second.huge));
}

}  // namespace nanhunt
