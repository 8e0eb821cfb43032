#include "blame/masks.h"

#include <doctest/doctest.h>

#include "tensor/thread_pool.h"

namespace nanhunt {
namespace {

TEST_CASE("masks that are cut among threads follow their layouts") {
  set_host_threads(3);
  constexpr int64_t kSize = int64_t{5} * 171 * 173;
  Mask buffer(kSize);
  for (int64_t at = 0; at < kSize; at += 7) {
    buffer[at] = 1 << at % 5;
  }
  const std::vector<Layout> views = {
      Layout::row_major({kSize}),
      {{173, 5, 171}, {1, int64_t{171} * 173, 173}},
      {{5, 171, 170}, {int64_t{171} * 173, 173, -1}, 172},
      {{3, 400, 171}, {1, 0, 5}},
      {{9, 30000}, {7, 0}},
      {{}, {}, 14},
  };
  for (const Layout& view : views) {
    CAPTURE(to_string(view.shape));
    Mask read;
    Mask merged(kSize);
    Mask marks(view.size());
    for_each_position(view, [&](int64_t at) {
      marks[read.size()] = read.size() % 11 == 0 ? 1 << read.size() % 7 : 0;
      merged[at] |= marks[read.size()];
      read.push_back(buffer[at]);
    });
    CHECK(read_through(view, buffer) == read);
    Mask target(kSize);
    merge_through(view, marks, target);
    CHECK(target == merged);
  }
  for (const int64_t position : {int64_t{0}, int64_t{4095}, int64_t{4096}, kSize - 1}) {
    CHECK(first_marked(only(position, kSize)) == position);
  }
}

}  // namespace
}  // namespace nanhunt
