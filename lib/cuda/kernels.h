// The kernels under device/, each with the one argument that it takes.
#pragma once

#include "cuda/device_view.h"
#include "cuda/gpu.h"
#include "graph/body.h"

namespace nanhunt::cuda {

// The bits of one element, with zeros above them. It is the type that CUDA's atomics take.
using Word = unsigned long long;

inline constexpr int kMaxInstructions = 32;
inline constexpr int kMaxSources = 8;
inline constexpr int kBlockThreads = 256;
// How many elements a thread takes through each instruction, to spread the cost of decoding it.
inline constexpr int kLanes = 4;

struct Instruction {
  enum class Kind : uint8_t {
    Load,      // From the source that args[0] numbers.
    Position,  // Where that source's element lies in its buffer, as int64.
    Constant,
    Widen,    // From `dtype` to its compute type.
    Apply,    // The functor of `primitive`, in the compute type of `dtype`.
    Convert,  // From the compute type `dtype` to the type `target`.
    Select,
  };

  Kind kind = Kind::Constant;
  Primitive primitive = Primitive::Constant;
  DType dtype = DType::Float32;
  DType target = DType::Float32;
  bool ignore_nan = false;
  bool saturate = false;
  bool flush_denormals = false;
  uint8_t result = 0;  // These number registers.
  uint8_t args[3] = {};
  Word constant = 0;

  bool operator==(const Instruction&) const = default;
};

// Computes the element at any row-major position. One kernel interprets every chain of element
// primitives, so a chain needs no memory between its links and no compiler at run time.
struct Program {
  int instruction_count;
  Instruction instructions[kMaxInstructions];
  DeviceView sources[kMaxSources];
};

// The layout of a tally: the counters of one tensor.
enum Tally : uint8_t { kNanCount, kPosInfCount, kNegInfCount, kLargestMagnitude, kTallyWords };

struct MapElements {
  Program program;
  int64_t size;
  DeviceView destination;  // Its buffer is null if the elements are only counted.
  Word* tally;             // Null if they are not counted.
  Word sign_bit;
  Word overflow;  // The first pattern above the finite ones: Inf, or NaN in a type without Inf.
};

struct Combiner {
  Combine combine;
  DType dtype;  // A compute type.
  bool ignore_nan;
  bool flush_denormals;
};

// The program runs over [results, terms]. A team of threads combines one chunk of a result's
// terms, in an order that depends on nothing but these numbers.
struct ReduceTerms {
  Program program;
  Combiner combiner;
  Word identity;
  int64_t results;
  int64_t terms;
  int64_t chunk_terms;
  int64_t chunks;
  int team;  // A power of two.
  // Whether neighbouring threads take neighbouring terms, or else neighbouring results.
  bool along_terms;
  DeviceView partials;  // [chunks, results]
};

// Both tensors are [lines, length]. One thread scans each chunk of a line.
struct ScanLines {
  DeviceView terms;
  DeviceView totals;
  Combiner combiner;
  int64_t lines;
  int64_t length;
  int64_t chunk_length;
  DeviceView carries;  // [lines, chunks - 1]: the running total at the end of each chunk.
};

// One pass of a stable merge sort, over packed lines whose runs of `run` elements are in order.
struct MergeRuns {
  const Word* keys;
  const int64_t* positions;  // Null in the first pass.
  Word* merged_keys;
  int64_t* merged_positions;
  int64_t size;
  int64_t length;
  int64_t run;
  DType dtype;  // Float64, Int64 or UInt64.
  bool descending;
};

// The words in which a kernel reports a bad index. The first is 0 if there was none.
enum IndexFault : uint8_t { kFaultRank, kFaultAxis, kFaultIndex, kIndexFaultWords };

// Turns the indexes of a gather or scatter into row numbers, or kNoIndex. Only these numbers are
// used as addresses.
struct ResolveIndexes {
  int axis_count;
  DeviceView indexes[kMaxAxes];  // Int64.
  int64_t lengths[kMaxAxes];
  int64_t count;
  bool wrap;
  bool clamp;
  int64_t* rows;
  Word* fault;  // Null unless a bad index raises.
};

struct GatherRows {
  DeviceView source;
  DeviceView result;
  const int64_t* rows;
  int64_t row_size;
  int64_t size;
  Word fill;
};

// The rows are sorted, so one thread does all the updates of an element, in order.
struct ScatterRows {
  DeviceView updates;
  DeviceView result;
  const int64_t* rows;
  const int64_t* positions;  // Of each sorted row among the updates.
  int64_t count;
  int64_t row_size;
  Combiner combiner;
};

// Each queues its kernel, unless there is nothing to do.
void launch(Gpu& gpu, const MapElements& job);
void launch(Gpu& gpu, const ReduceTerms& job);
void launch(Gpu& gpu, const ScanLines& job);
void launch(Gpu& gpu, const MergeRuns& job);
void launch(Gpu& gpu, const ResolveIndexes& job);
void launch(Gpu& gpu, const GatherRows& job);
void launch(Gpu& gpu, const ScatterRows& job);

}  // namespace nanhunt::cuda
