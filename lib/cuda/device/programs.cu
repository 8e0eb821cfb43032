// The kernels that run a Program: to store and count its elements, or to reduce them.
#include "cuda/device/interpreter.cuh"

namespace nanhunt::cuda {
namespace {

struct ThreadTally {
  Word nan = 0;
  Word posinf = 0;
  Word neginf = 0;
  // Without its sign, a float's bit pattern orders like its magnitude, with Inf and NaN on top.
  Word largest = 0;

  __device__ void count(const MapElements& job, Word word) {
    const Word magnitude = word & (job.sign_bit - 1);
    if (magnitude < job.overflow) {
      largest = magnitude > largest ? magnitude : largest;
    } else if (magnitude > job.overflow || job.overflow == job.sign_bit - 1) {
      ++nan;
    } else if (word == magnitude) {
      ++posinf;
    } else {
      ++neginf;
    }
  }
};

// Every thread of the block calls this.
__device__ void add_to_tally(Word* tally, const ThreadTally& own) {
  __shared__ Word words[kTallyWords][kBlockThreads];
  const unsigned self = threadIdx.x;
  words[kNanCount][self] = own.nan;
  words[kPosInfCount][self] = own.posinf;
  words[kNegInfCount][self] = own.neginf;
  words[kLargestMagnitude][self] = own.largest;
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();
    if (self < half) {
      for (int count = 0; count < kLargestMagnitude; ++count) {
        words[count][self] += words[count][self + half];
      }
      Word* largest = words[kLargestMagnitude];
      largest[self] = largest[self + half] > largest[self] ? largest[self + half] : largest[self];
    }
  }
  if (self == 0) {
    for (int count = 0; count < kLargestMagnitude; ++count) {
      if (words[count][0] != 0) {
        atomicAdd(&at(tally, count), words[count][0]);
      }
    }
    atomicMax(&at(tally, kLargestMagnitude), words[kLargestMagnitude][0]);
  }
}

__global__ void __launch_bounds__(kBlockThreads, 3)
    map_elements(const __grid_constant__ MapElements job) {
  ThreadTally tally;
  const int64_t gap = blockDim.x;
  for (int64_t first = blockIdx.x * gap * kLanes + threadIdx.x; first < job.size;
       first += thread_count() * kLanes) {
    const Lanes lanes = run_program(job.program, first, gap, job.size);
    NANHUNT_UNROLL(4)
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t position = first + lane * gap;
      if (position < job.size && job.destination.buffer != nullptr) {
        store(job.destination, position, lanes.words[lane]);
      }
      if (position < job.size && job.tally != nullptr) {
        tally.count(job, lanes.words[lane]);
      }
    }
  }
  if (job.tally != nullptr) {
    add_to_tally(job.tally, tally);
  }
}

// Reduces one thread's share of a chunk.
__device__ Word reduce_share(const ReduceTerms& job, int64_t partial, int member) {
  const int64_t line = partial % job.results * job.terms;
  const int64_t begin = line + partial / job.results * job.chunk_terms;
  const int64_t end =
      begin + job.chunk_terms < line + job.terms ? begin + job.chunk_terms : line + job.terms;
  const int64_t gap = job.team;
  Word total = job.identity;
  for (int64_t first = begin + member; first < end; first += gap * kLanes) {
    const Lanes lanes = run_program(job.program, first, gap, end);
    for (int lane = 0; lane < kLanes; ++lane) {
      if (first + lane * gap < end) {
        total = combine(job.combiner, total, lanes.words[lane]);
      }
    }
  }
  return total;
}

__global__ void __launch_bounds__(kBlockThreads, 3)
    reduce_terms(const __grid_constant__ ReduceTerms job) {
  __shared__ Word totals[kBlockThreads];
  const int self = static_cast<int>(threadIdx.x);
  const int teams = static_cast<int>(blockDim.x) / job.team;
  const int member = job.along_terms ? self % job.team : self / teams;
  const int next_member = job.along_terms ? 1 : teams;
  const int64_t partial =
      int64_t{blockIdx.x} * teams + (job.along_terms ? self / job.team : self % teams);
  const bool has_work = partial < job.chunks * job.results;
  totals[self] = has_work ? reduce_share(job, partial, member) : job.identity;
  for (int half = job.team / 2; half > 0; half /= 2) {
    __syncthreads();
    if (member < half) {
      totals[self] = combine(job.combiner, totals[self], totals[self + half * next_member]);
    }
  }
  if (has_work && member == 0) {
    store(job.partials, partial, totals[self]);
  }
}

}  // namespace

void launch(Gpu& gpu, const MapElements& job) {
  launch_over(gpu, map_elements, job, divide_up(job.size, kLanes));
}

void launch(Gpu& gpu, const ReduceTerms& job) {
  const int64_t threads = job.chunks * job.results * job.team;
  if (threads > 0) {
    const int block_size = block_size_for(threads);
    launch_blocks(gpu, reduce_terms, job, divide_up(threads, block_size), block_size);
  }
}

}  // namespace nanhunt::cuda
