#include "checkpoint/scan.h"

#include <mutex>

#include "checkpoint/checkpoint.h"
#include "cpu/scan.h"
#include "tensor/simd.h"

namespace nanhunt {
namespace {

// Small enough to be in the cache still when it is scanned.
constexpr int64_t kChunkBytes = int64_t{256} << 10;
// Halfway from float16's largest value, 65504, to 2^16. The tie rounds to even, which is Inf.
constexpr double kFloat16Overflow = 65520;

// Some elements of a tensor, in the thread's scratch memory.
struct Chunk {
  DType dtype;
  std::byte* elements;
  int64_t count;
};

template <typename T>
NANHUNT_SIMD double largest_integer(const T* elements, int64_t count) {
  T low = 0;
  T high = 0;
  for (int64_t i = 0; i < count; ++i) {
    low = std::min(low, elements[i]);
    high = std::max(high, elements[i]);
  }
  return std::max(static_cast<double>(high), -static_cast<double>(low));
}

Counts count_chunk(const Chunk& chunk) {
  Counts counts;
  visit_dtype(chunk.dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (std::is_same_v<T, bool>) {
      // A file may hold any byte, which a C++ bool may not.
      const auto* bytes = reinterpret_cast<const uint8_t*>(chunk.elements);
      counts.max_abs = std::min(largest_integer(bytes, chunk.count), 1.0);
    } else if constexpr (std::is_integral_v<T>) {
      counts.max_abs = largest_integer(reinterpret_cast<const T*>(chunk.elements), chunk.count);
    } else {
      cpu::scan_packed(chunk.dtype, chunk.elements, chunk.count, counts);
    }
  });
  return counts;
}

// Calls visit(position, value), with a double or a complex double.
template <typename Visit>
void for_each_value(const Chunk& chunk, const Visit& visit) {
  const std::shared_ptr<std::byte> unowned(std::shared_ptr<std::byte>(), chunk.elements);
  int64_t position = 0;
  for_each_inexact(Tensor{chunk.dtype, Layout::row_major({chunk.count}), unowned},
                   [&](auto value) { visit(position++, value); });
}

int64_t count_overflows(const Chunk& chunk) {
  int64_t count = 0;
  for_each_value(chunk, [&](int64_t /*position*/, auto value) {
    const double size = std::max(std::fabs(std::real(value)), std::fabs(std::imag(value)));
    count += size >= kFloat16Overflow && classify(value) == kFinite ? 1 : 0;
  });
  return count;
}

int64_t first_bad_in(const Chunk& chunk) {
  int64_t first = chunk.count;
  for_each_value(chunk, [&](int64_t position, auto value) {
    first = classify(value) == kFinite ? first : std::min(first, position);
  });
  return first;
}

// Reads one tensor, whose type has a DType to be scanned as.
class ChunkReader {
 public:
  ChunkReader(const InputFile& file, int64_t data_start, const HeaderEntry& entry, DType dtype)
      : file_(file),
        start_(data_start + entry.begin),
        bytes_(entry.end - entry.begin),
        bits_(entry.type->bits),
        dtype_(dtype) {
    for (int pattern = 0; entry.type->widen != nullptr && pattern < 1 << bits_; ++pattern) {
      values_.push_back(entry.type->widen(pattern));
    }
  }

  int64_t chunks() const { return divide_up(bytes_, kChunkBytes); }
  int64_t position_of(int64_t chunk) const { return chunk * kChunkBytes * 8 / bits_; }

  Chunk read(int64_t chunk) const {
    const int64_t bytes = std::min(kChunkBytes, bytes_ - chunk * kChunkBytes);
    const int64_t count = bytes * 8 / bits_;
    const int64_t wide_bytes = values_.empty() ? 0 : count * info(dtype_).bytes;
    std::byte* scratch = thread_scratch(wide_bytes + bytes);
    file_.read(start_ + chunk * kChunkBytes, bytes, scratch + wide_bytes);
    if (!values_.empty()) {
      widen(reinterpret_cast<uint8_t*>(scratch + wide_bytes), bytes,
            reinterpret_cast<float*>(scratch));
    }
    return {dtype_, scratch, count};
  }

 private:
  void widen(const uint8_t* packed, int64_t bytes, float* wide) const {
    for (int64_t i = 0; i < bytes; ++i) {
      if (bits_ == 4) {
        wide[2 * i] = values_[packed[i] & 15];
        wide[2 * i + 1] = values_[packed[i] >> 4];
      } else {
        wide[i] = values_[packed[i]];
      }
    }
  }

  const InputFile& file_;
  int64_t start_;
  int64_t bytes_;
  int64_t bits_;
  DType dtype_;
  std::vector<float> values_;  // Of each pattern, if the type must be widened.
};

void scan_values(const ChunkReader& reader, ThreadPool& threads, TensorScan& tensor) {
  std::mutex mutex;
  threads.run(reader.chunks(), [&](int64_t number) {
    const Chunk chunk = reader.read(number);
    const Counts counts = count_chunk(chunk);
    const int64_t overflows = counts.max_abs >= kFloat16Overflow ? count_overflows(chunk) : 0;
    const int64_t position = reader.position_of(number);
    const std::lock_guard lock(mutex);
    tensor.counts.merge(counts);
    tensor.float16_overflows += overflows;
    if (counts.bad() > 0 && position < tensor.first_bad.value_or(INT64_MAX)) {
      tensor.first_bad = position + first_bad_in(chunk);
    }
  });
}

void scan_shard(Shard& shard, ThreadPool& threads, CheckpointScan& scan) {
  const InputFile file(shard.path);
  for (HeaderEntry& entry : shard.entries) {
    const std::optional<DType> dtype = entry.type->dtype;
    TensorScan& tensor = scan.tensors.emplace_back();
    if (dtype) {
      scan_values(ChunkReader(file, shard.data_start, entry, *dtype), threads, tensor);
    }
    if (!dtype || tensor.counts.bad() == element_count(entry.shape)) {
      tensor.counts.max_abs = -1;
    }
    tensor.name = std::move(entry.name);
    tensor.file = scan.files.size();
    tensor.dtype = entry.type->name;
    tensor.is_inexact = !dtype || is_inexact(*dtype);
    tensor.shape = std::move(entry.shape);
  }
  file.require_unchanged(shard.stamp);
  scan.files.push_back(shard.name);
  scan.bytes += shard.bytes;
}

}  // namespace

CheckpointScan scan_checkpoint(const std::string& path, int threads) {
  Checkpoint checkpoint = open_checkpoint(path);
  CheckpointScan scan;
  scan.path = path;
  scan.notes = checkpoint.notes;
  ThreadPool pool(threads);
  for (Shard& shard : checkpoint.shards) {
    scan_shard(shard, pool, scan);
    shard.entries = std::vector<HeaderEntry>();
  }
  return scan;
}

}  // namespace nanhunt
