#include "blame/masks.h"

#include <algorithm>
#include <functional>

#include "tensor/runs.h"

namespace nanhunt {
namespace {

bool is_marked(uint8_t mark) {
  return mark != 0;
}

// Long enough for vector code, and short enough to stop soon after the first mark.
constexpr int64_t kSearchBlock = 4096;

uint8_t union_of_run(const uint8_t* marks, int64_t count) {
  uint8_t all = 0;
  for (int64_t i = 0; i < count; ++i) {
    all |= marks[i];
  }
  return all;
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
  const uint8_t* next = marks.data();
  for_each_run(view, [&](int64_t start, int64_t length, int64_t step) {
    const uint8_t* source = next;
    uint8_t* target = buffer.data() + start;
    if (step == 1) {
      std::transform(source, source + length, target, target, std::bit_or<>());
    } else if (step == 0) {
      *target |= union_of_run(source, length);
    } else {
      for (int64_t i = 0; i < length; ++i) {
        target[i * step] |= source[i];
      }
    }
    next += length;
  });
}

void merge(Mask marks, Mask& into) {
  if (into.empty()) {
    into = std::move(marks);
  } else {
    std::transform(marks.begin(), marks.end(), into.begin(), into.begin(), std::bit_or<>());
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
  return std::ranges::find_if(mask, is_marked) - mask.begin();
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
