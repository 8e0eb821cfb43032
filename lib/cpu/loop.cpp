#include "cpu/loop.h"

#include <memory>

#include "cpu/scan.h"

namespace nanhunt::cpu {

std::vector<int> Loop::buffers() const {
  std::vector<int> all;
  const auto add = [&](const auto& accesses) {
    for (const auto& access : accesses) {
      all.push_back(access.buffer);
    }
  };
  add(uniforms);
  add(loads);
  add(stores);
  return all;
}

void Loop::run(const RunContext& context) const {
  context.threads.split(size, 1, [&](int64_t begin, int64_t end) {
    LoopTask task(*this, context);
    for (int64_t start = begin; start < end; start += kBlock) {
      task.compute(start, std::min(kBlock, end - start));
    }
  });
}

LoopTask::LoopTask(const Loop& loop, const RunContext& context, int64_t spare_bytes)
    : loop_(loop), context_(context) {
  const size_t register_count = loop.scratch_offsets.size();
  const size_t store_count = loop.stores.size();
  const size_t table_bytes =
      (register_count + store_count) * sizeof(std::byte*) + store_count * sizeof(Counts);
  scratch_ = thread_scratch(loop.scratch_bytes + spare_bytes + table_bytes);
  spare_ = scratch_ + loop.scratch_bytes;
  registers_ = reinterpret_cast<std::byte**>(spare_ + spare_bytes);
  in_place_ = registers_ + register_count;
  counts_ = reinterpret_cast<Counts*>(in_place_ + store_count);
  std::uninitialized_value_construct_n(counts_, store_count);

  for (size_t reg = 0; reg < register_count; ++reg) {
    registers_[reg] = scratch_ + loop.scratch_offsets[reg];
  }
  for (const Loop::Load& load : loop.uniforms) {
    load.layout.read(context.buffers[load.buffer], 0, std::min(loop.size, kBlock),
                     registers_[load.target]);
  }
}

LoopTask::~LoopTask() {
  for (size_t i = 0; i < loop_.stores.size(); ++i) {
    if (loop_.stores[i].counts != kNotScanned) {
      merge_shared(context_.counts[loop_.stores[i].counts], counts_[i]);
    }
  }
}

void LoopTask::compute(int64_t start, int64_t count) {
  const auto scratch_of = [&](int reg) { return scratch_ + loop_.scratch_offsets[reg]; };
  for (const Loop::Load& load : loop_.loads) {
    registers_[load.target] = scratch_of(load.target);
  }
  for (size_t i = 0; i < loop_.stores.size(); ++i) {
    const Loop::Store& store = loop_.stores[i];
    in_place_[i] = store.layout.in_place(context_.buffers[store.buffer], start, count);
    registers_[store.source] = in_place_[i] != nullptr ? in_place_[i] : scratch_of(store.source);
  }
  for (const Loop::Load& load : loop_.uniforms) {
    registers_[load.target] = scratch_of(load.target);
  }
  for (const Loop::Load& load : loop_.loads) {
    std::byte*& block = registers_[load.target];
    block = load.layout.fetch(context_.buffers[load.buffer], start, count, block);
  }

  for (const auto& [kernel, target, sources] : loop_.instructions) {
    kernel(registers_[target], registers_[sources[0]], registers_[sources[1]],
           registers_[sources[2]], count);
  }

  for (size_t i = 0; i < loop_.stores.size(); ++i) {
    const Loop::Store& store = loop_.stores[i];
    const std::byte* block = registers_[store.source];
    if (block != in_place_[i] && !store.is_only_scanned) {
      store.layout.write(context_.buffers[store.buffer], start, count, block);
    }
    if (store.counts != kNotScanned) {
      scan_packed(store.dtype, block, count, counts_[i]);
    }
  }
}

}  // namespace nanhunt::cpu
