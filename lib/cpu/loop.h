// A fused loop: a short program of block kernels, run on one block of elements after another so
// that intermediate values never leave the cache.
#pragma once

#include <array>
#include <vector>

#include "cpu/block_kernels.h"
#include "cpu/plan.h"
#include "cpu/strided.h"

namespace nanhunt::cpu {

// A register holds one block of one value, and is written once.
struct Loop {
  struct Load {
    int target;
    int buffer;
    Strided layout;
  };
  struct Instruction {
    BlockKernel kernel;
    int target;
    std::array<int, 3> sources;
  };
  struct Store {
    int source;
    int buffer;
    Strided layout;
    DType dtype;
    int counts;  // The entry of RunContext::counts, or kNotScanned.
    bool is_only_scanned;
  };

  int64_t size = 0;
  std::vector<Load> uniforms;  // The same in every block, so loaded once.
  std::vector<Load> loads;
  std::vector<Instruction> instructions;
  std::vector<Store> stores;
  // Where each register lies in scratch memory, unless it can be used in place.
  std::vector<int64_t> scratch_offsets;
  int64_t scratch_bytes = 0;

  std::vector<int> buffers() const;
  void run(const RunContext& context) const;
};

// One task's state for running a loop. It lives in the thread's scratch memory.
class LoopTask {
 public:
  LoopTask(const Loop& loop, const RunContext& context, int64_t spare_bytes = 0);
  // Adds its counts to those of the context.
  ~LoopTask();
  LoopTask(const LoopTask&) = delete;
  LoopTask& operator=(const LoopTask&) = delete;

  // Computes and stores at most kBlock elements.
  void compute(int64_t start, int64_t count);
  // A register's contents after compute(). It must be the one that LoopBuilder::build was told to
  // keep.
  const std::byte* value(int reg) const { return registers_[reg]; }
  std::byte* spare() const { return spare_; }

 private:
  const Loop& loop_;
  const RunContext& context_;
  std::byte* scratch_;
  std::byte* spare_;
  std::byte** registers_;
  std::byte** in_place_;  // For each store, or null.
  Counts* counts_;        // For each store.
};

}  // namespace nanhunt::cpu
