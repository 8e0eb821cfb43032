#include "blame/masks.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "blame/combine_masks.h"
#include "tensor/runs.h"

namespace nanhunt {
namespace {

bool is_marked(uint8_t mark) {
  return mark != 0;
}

// Long enough for vector code, and short enough to stop soon after the first mark.
constexpr int64_t kSearchBlock = 4096;

NANHUNT_SIMD uint8_t union_of_run(const uint8_t* marks, int64_t count) {
  uint8_t all = 0;
  for (int64_t i = 0; i < count; ++i) {
    all |= marks[i];
  }
  return all;
}

NANHUNT_SIMD void merge_runs(const Layout& flat, int64_t begin, int64_t end, const uint8_t* marks,
                             uint8_t* buffer) {
  for_each_run(flat, begin, end, [&](ContiguousRun run) {
    const uint8_t* __restrict source = marks + run.first;
    uint8_t* __restrict target = buffer + run.position;
    if (run.step == 1) {
      std::transform(source, source + run.length, target, target, std::bit_or<>());
    } else if (run.step == 0) {
      *target |= std::accumulate(source, source + run.length, uint8_t{0}, std::bit_or<>());
    } else {
      for (int64_t i = 0; i < run.length; ++i) {
        target[i * run.step] |= source[i];
      }
    }
  });
}

Mask elements_equal_to(const Tensor& tensor, float wanted) {
  Mask mask(tensor.size());
  visit_dtype(tensor.dtype, [&]<typename T>(std::type_identity<T>) {
    using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;
    using Wide = std::conditional_t<kIsComplex<T>, std::complex<double>, Real>;
    const T* buffer = reinterpret_cast<const T*>(tensor.memory.get());
    map_to_bytes(buffer, tensor.layout, mask.data(),
                 [wanted](T value) { return static_cast<Wide>(value) == Wide(wanted); });
  });
  return mask;
}

}  // namespace

Mask read_through(const Layout& view, const Mask& buffer) {
  Mask marks(view.size());
  map_to_bytes(buffer.data(), view, marks.data(), std::identity());
  return marks;
}

void merge_through(const Layout& view, const Mask& marks, Mask& buffer) {
  const Layout flat = view.coalesced();
  const auto merge_range = [&](int64_t begin, int64_t end) {
    merge_runs(flat, begin, end, marks.data(), buffer.data());
  };
  // Threads must not share a position.
  if (view.size() > kTaskElements && view.is_dense()) {
    host_threads().split(view.size(), 1, merge_range);
  } else {
    merge_range(0, view.size());
  }
}

void merge(Mask marks, Mask& into) {
  if (into.empty()) {
    into = std::move(marks);
  } else if (!marks.empty()) {
    into = combined(std::move(into), marks, std::bit_or<>());
  }
}

bool any(const Mask& mask) {
  for (int64_t start = 0; start < std::ssize(mask); start += kSearchBlock) {
    if (union_of_run(mask.data() + start, std::min(kSearchBlock, std::ssize(mask) - start)) != 0) {
      return true;
    }
  }
  return false;
}

uint8_t union_of(const Mask& mask) {
  return union_of_run(mask.data(), std::ssize(mask));
}

int64_t count_marked(const Mask& mask) {
  return std::ranges::count_if(mask, is_marked);
}

int64_t first_marked(const Mask& mask) {
  int64_t start = 0;
  while (start + kSearchBlock < std::ssize(mask) &&
         union_of_run(mask.data() + start, kSearchBlock) == 0) {
    start += kSearchBlock;
  }
  return std::find_if(mask.begin() + start, mask.end(), is_marked) - mask.begin();
}

Mask only(int64_t position, int64_t size) {
  Mask mask(size);
  mask[position] = 1;
  return mask;
}

Mask zero_elements(const Tensor& tensor) {
  return elements_equal_to(tensor, 0);
}

bool holds_only_zero_and_one(const Tensor& tensor) {
  return count_marked(zero_elements(tensor)) + count_marked(elements_equal_to(tensor, 1)) ==
         tensor.size();
}

}  // namespace nanhunt
