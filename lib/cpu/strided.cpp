#include "cpu/strided.h"

#include <cstdlib>
#include <numeric>

#include "tensor/simd.h"

namespace nanhunt::cpu {
namespace {

template <typename T>
NANHUNT_SIMD void read_runs(const Strided& layout, const T* __restrict buffer, int64_t start,
                            int64_t count, T* __restrict block) {
  // A stride that is known at compile time lets the loop be vectorised.
  const auto read_with = [&](auto step) {
    layout.for_each_run(start, count, [&](int64_t position, int64_t length) {
      for (int64_t i = 0; i < length; ++i) {
        block[i] = buffer[position + i * step];
      }
      block += length;
    });
  };
  switch (layout.step()) {
    case 0:
      return read_with(std::integral_constant<int64_t, 0>{});
    case 1:
      return layout.for_each_run(start, count, [&](int64_t position, int64_t length) {
        copy_run(block, buffer + position, length);
        block += length;
      });
    case 2:
      return read_with(std::integral_constant<int64_t, 2>{});
    default:
      return read_with(layout.step());
  }
}

template <typename T>
NANHUNT_SIMD void write_runs(const Strided& layout, T* buffer, int64_t start, int64_t count,
                             const T* block) {
  const int64_t step = layout.step();
  layout.for_each_run(start, count, [&](int64_t position, int64_t length) {
    if (step == 1) {
      copy_run(buffer + position, block, length);
    } else {
      for (int64_t i = 0; i < length; ++i) {
        buffer[position + i * step] = block[i];
      }
    }
    block += length;
  });
}

}  // namespace

Strided::Strided(const Layout& layout, DType dtype)
    : flat_(layout.coalesced()), element_bytes_(info(dtype).bytes) {
  if (flat_.shape.empty() || layout.size() == 0) {
    flat_ = {{1}, {1}, layout.offset};
  }
}

void Strided::read(const std::byte* buffer, int64_t start, int64_t count, std::byte* block) const {
  visit_width(element_bytes_, [&]<typename T>(std::type_identity<T>) {
    read_runs(*this, reinterpret_cast<const T*>(buffer), start, count, reinterpret_cast<T*>(block));
  });
}

void Strided::write(std::byte* buffer, int64_t start, int64_t count, const std::byte* block) const {
  visit_width(element_bytes_, [&]<typename T>(std::type_identity<T>) {
    write_runs(*this, reinterpret_cast<T*>(buffer), start, count,
               reinterpret_cast<const T*>(block));
  });
}

Layout dense_layout(const Shape& shape, const Shape& order) {
  Layout layout{shape, Shape(shape.size()), 0};
  int64_t stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    layout.strides[order[i]] = stride;
    stride *= shape[order[i]];
  }
  return layout;
}

Layout axes_of(const Layout& layout, size_t begin, size_t end) {
  const auto part = [&](const Shape& all) { return Shape(all.data() + begin, all.data() + end); };
  return {part(layout.shape), part(layout.strides), 0};
}

}  // namespace nanhunt::cpu
