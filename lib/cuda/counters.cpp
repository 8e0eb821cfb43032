#include "cuda/counters.h"

#include <utility>

namespace nanhunt::cuda {
namespace {

// Enough for a batch of usual ops.
constexpr int64_t kPageWords = 8192;

}  // namespace

DeviceCounters::Entry DeviceCounters::add(int64_t word_count) {
  if (pages_.empty() || used_ + word_count > kPageWords) {
    pages_.push_back(gpu_.allocate(DType::UInt64, {kPageWords}));
    gpu_.zero(pages_.back().memory.get(), pages_.back().bytes());
    used_ = 0;
  }
  Entry entry{pages_.back().with_layout({{word_count}, {1}, used_}),
              (pages_.size() - 1) * kPageWords + used_};
  used_ += word_count;
  return entry;
}

std::vector<Word> DeviceCounters::close() {
  std::vector<Word> words;
  for (const Tensor& page : std::exchange(pages_, {})) {
    const size_t first = words.size();
    words.resize(first + kPageWords);
    gpu_.download(&words[first], page.memory.get(), page.bytes());
  }
  return words;
}

}  // namespace nanhunt::cuda
