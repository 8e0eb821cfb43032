// The kernels for which the order of elements matters: scans, sorting and indexing.
#include "cuda/device/words.cuh"
#include "kernels/attributes.h"

namespace nanhunt::cuda {
namespace {

__global__ void scan_lines(const __grid_constant__ ScanLines job) {
  const int64_t chunks = (job.length + job.chunk_length - 1) / job.chunk_length;
  for (int64_t chunk = thread_number(); chunk < job.lines * chunks; chunk += thread_count()) {
    const int64_t line = chunk / chunks * job.length;
    const int64_t begin = chunk % chunks * job.chunk_length;
    const int64_t end = std::min(begin + job.chunk_length, job.length);
    Word total = begin == 0 ? 0 : load(job.carries, chunk - chunk / chunks - 1);
    for (int64_t i = begin; i < end; ++i) {
      const Word term = load(job.terms, line + i);
      total = i == 0 ? term : combine(job.combiner, total, term);
      store(job.totals, line + i, total);
    }
  }
}

__device__ bool comes_before(const MergeRuns& job, Word first, Word second) {
  const Word x = job.descending ? second : first;
  const Word y = job.descending ? first : second;
  if (job.dtype == DType::Float64) {
    const auto left = from_word<double>(x);
    const auto right = from_word<double>(y);
    return left < right || (is_nan(right) && !is_nan(left));
  }
  return job.dtype == DType::Int64 ? from_word<int64_t>(x) < from_word<int64_t>(y) : x < y;
}

// Each element finds its merged position by a binary search in the other run. Ties go to the left
// run.
__global__ void merge_runs(const __grid_constant__ MergeRuns job) {
  for (int64_t self = thread_number(); self < job.size; self += thread_count()) {
    const int64_t in_line = self % job.length;
    const int64_t line_end = self - in_line + job.length;
    const int64_t begin = self - in_line % (2 * job.run);
    const int64_t middle = begin + job.run < line_end ? begin + job.run : line_end;
    const int64_t end = middle + job.run < line_end ? middle + job.run : line_end;
    const bool is_left = self < middle;
    const Word key = at(job.keys, self);
    int64_t low = is_left ? middle : begin;
    int64_t high = is_left ? end : middle;
    while (low < high) {
      const int64_t probe = low + (high - low) / 2;
      const Word other = at(job.keys, probe);
      if (is_left ? comes_before(job, other, key) : !comes_before(job, key, other)) {
        low = probe + 1;
      } else {
        high = probe;
      }
    }
    const int64_t target = self + low - middle;
    at(job.merged_keys, target) = key;
    at(job.merged_positions, target) = job.positions == nullptr ? in_line : at(job.positions, self);
  }
}

__global__ void resolve_indexes(const __grid_constant__ ResolveIndexes job) {
  for (int64_t position = thread_number(); position < job.count; position += thread_count()) {
    int64_t row = 0;
    for (int axis = 0; axis < job.axis_count && row != kNoIndex; ++axis) {
      const int64_t length = job.lengths[axis];
      auto index = from_word<int64_t>(load(job.indexes[axis], position));
      index += job.wrap && index < 0 ? length : 0;
      if (index >= 0 && index < length) {
        row = row * length + index;
      } else if (job.clamp) {
        row = row * length + (index < 0 ? 0 : length - 1);
      } else {
        row = kNoIndex;
        if (job.fault != nullptr) {
          // Inverted, so that the first bad index ranks highest and none ranks 0.
          atomicMax(&at(job.fault, kFaultRank), ~static_cast<Word>(position * kMaxAxes + axis));
        }
      }
    }
    at(job.rows, position) = row;
  }
}

// Saves the bad index, since later ops may overwrite it before the host reads the fault.
__global__ void describe_fault(const __grid_constant__ ResolveIndexes job) {
  if (const Word rank = at(job.fault, kFaultRank); rank != 0) {
    const Word axis = ~rank % kMaxAxes;
    at(job.fault, kFaultAxis) = axis;
    at(job.fault, kFaultIndex) = load(job.indexes[axis], static_cast<int64_t>(~rank / kMaxAxes));
  }
}

__global__ void gather_rows(const __grid_constant__ GatherRows job) {
  for (int64_t position = thread_number(); position < job.size; position += thread_count()) {
    const int64_t row = at(job.rows, position / job.row_size);
    const Word word =
        row == kNoIndex ? job.fill : load(job.source, row * job.row_size + position % job.row_size);
    store(job.result, position, word);
  }
}

__global__ void scatter_rows(const __grid_constant__ ScatterRows job) {
  for (int64_t item = thread_number(); item < job.count * job.row_size; item += thread_count()) {
    const int64_t first = item / job.row_size;
    const int64_t column = item % job.row_size;
    const int64_t row = at(job.rows, first);
    if (row == kNoIndex || (first > 0 && at(job.rows, first - 1) == row)) {
      continue;
    }
    Word total = load(job.result, row * job.row_size + column);
    for (int64_t next = first; next < job.count && at(job.rows, next) == row; ++next) {
      const Word update = load(job.updates, at(job.positions, next) * job.row_size + column);
      total = job.combiner.combine == Combine::Set ? update : combine(job.combiner, total, update);
    }
    store(job.result, row * job.row_size + column, total);
  }
}

}  // namespace

void launch(Gpu& gpu, const ScanLines& job) {
  launch_over(gpu, scan_lines, job, job.lines * divide_up(job.length, job.chunk_length));
}

void launch(Gpu& gpu, const MergeRuns& job) {
  launch_over(gpu, merge_runs, job, job.size);
}

void launch(Gpu& gpu, const ResolveIndexes& job) {
  launch_over(gpu, resolve_indexes, job, job.count);
  launch_over(gpu, describe_fault, job, job.fault == nullptr ? 0 : 1);
}

void launch(Gpu& gpu, const GatherRows& job) {
  launch_over(gpu, gather_rows, job, job.size);
}

void launch(Gpu& gpu, const ScatterRows& job) {
  launch_over(gpu, scatter_rows, job, job.count * job.row_size);
}

}  // namespace nanhunt::cuda
