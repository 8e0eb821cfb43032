#include "cpu/scan.h"

#include <bit>
#include <limits>

#include "cpu/strided.h"
#include "tensor/simd.h"

namespace nanhunt::cpu {
namespace {

// Without its sign, a float's bit pattern orders like its magnitude, with Inf and then NaN on top.
template <typename Bits>
constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1;

template <typename Bits>
NANHUNT_SIMD Bits largest_magnitude(const Bits* elements, int64_t count) {
  Bits largest = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) {
    largest = std::max<Bits>(largest, elements[i] & kMagnitude<Bits>);
  }
  return largest;
}

// Gives the largest finite magnitude. `overflow` is the first pattern above the finite ones.
template <typename Bits>
NANHUNT_SIMD Bits count_bad_patterns(const Bits* elements, int64_t count, Bits overflow,
                                     Counts& counts) {
  const Bits negative_overflow = overflow | static_cast<Bits>(~kMagnitude<Bits>);
  Bits largest = 0;
  int32_t above = 0;
  int32_t positive = 0;
  int32_t negative = 0;
  for (int64_t i = 0; i < count; ++i) {
    const Bits magnitude = elements[i] & kMagnitude<Bits>;
    above += magnitude > overflow;
    positive += elements[i] == overflow;
    negative += elements[i] == negative_overflow;
    largest = std::max<Bits>(largest, magnitude & -static_cast<Bits>(magnitude < overflow));
  }
  if (overflow == kMagnitude<Bits>) {  // A type without Inf.
    counts.nan += positive + negative;
  } else {
    counts.merge({above, positive, negative});
  }
  return largest;
}

template <typename T, typename Bits>
void scan_floats(const std::byte* bytes, int64_t count, Counts& counts) {
  constexpr int64_t kChunk = 4 * kBlock;
  const auto* elements = reinterpret_cast<const Bits*>(bytes);
  Bits overflow = 0;
  if constexpr (kIsNarrowFloat<T>) {
    overflow = T::kOverflow;
  } else {
    overflow = std::bit_cast<Bits>(std::numeric_limits<T>::infinity());
  }
  Bits largest = 0;
  for (int64_t start = 0; start < count; start += kChunk) {
    const int64_t length = std::min(kChunk, count - start);
    Bits top = largest_magnitude(elements + start, length);
    if (top >= overflow) {
      top = count_bad_patterns(elements + start, length, overflow, counts);
    }
    largest = std::max(largest, top);
  }
  counts.max_abs = std::max(counts.max_abs, static_cast<double>(std::bit_cast<T>(largest)));
}

template <typename Part, typename Bits>
void scan_complex(const std::byte* bytes, int64_t count, Counts& counts) {
  Counts parts;
  scan_floats<Part, Bits>(bytes, 2 * count, parts);
  if (parts.bad() == 0) {
    counts.merge(parts);
    return;
  }
  const auto* elements = reinterpret_cast<const std::complex<Part>*>(bytes);
  for (int64_t i = 0; i < count; ++i) {
    const std::complex<double> value = elements[i];
    const Badness badness = classify(value);
    const double size = std::max(std::fabs(value.real()), std::fabs(value.imag()));
    counts.merge(
        {badness == kNan, badness == kPosInf, badness == kNegInf, badness == kFinite ? size : 0});
  }
}

}  // namespace

void scan_packed(DType dtype, const std::byte* elements, int64_t count, Counts& counts) {
  switch (dtype) {
    case DType::Float64:
      return scan_floats<double, uint64_t>(elements, count, counts);
    case DType::Float32:
      return scan_floats<float, uint32_t>(elements, count, counts);
    case DType::Float16:
      return scan_floats<Float16, uint16_t>(elements, count, counts);
    case DType::BFloat16:
      return scan_floats<BFloat16, uint16_t>(elements, count, counts);
    case DType::Float8E4M3:
      return scan_floats<Float8E4M3, uint8_t>(elements, count, counts);
    case DType::Float8E5M2:
      return scan_floats<Float8E5M2, uint8_t>(elements, count, counts);
    case DType::Complex64:
      return scan_complex<float, uint32_t>(elements, count, counts);
    case DType::Complex128:
      return scan_complex<double, uint64_t>(elements, count, counts);
    default:
      return;
  }
}

Counts scan_tensor(ThreadPool& threads, const Tensor& tensor) {
  Counts total;
  const int64_t size = tensor.size();
  if (!is_inexact(tensor.dtype) || size == 0) {
    return total;
  }
  if (size <= kTaskElements && tensor.layout.is_row_major()) {
    const int64_t skipped = tensor.layout.offset * info(tensor.dtype).bytes;
    scan_packed(tensor.dtype, tensor.memory.get() + skipped, size, total);
    return total;
  }
  const Strided elements(permuted(tensor.layout, memory_order(tensor.layout)), tensor.dtype);
  threads.split(size, 1, [&](int64_t begin, int64_t end) {
    std::byte* block = thread_scratch((end - begin) * elements.element_bytes());
    Counts part;
    scan_packed(tensor.dtype, elements.fetch(tensor.memory.get(), begin, end - begin, block),
                end - begin, part);
    merge_shared(total, part);
  });
  return total;
}

void merge_shared(Counts& total, const Counts& part) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  total.merge(part);
}

}  // namespace nanhunt::cpu
