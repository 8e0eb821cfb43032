#include "cpu/loop_builder.h"

#include <map>

#include "tensor/denormals.h"

namespace nanhunt::cpu {
namespace {

// Only plain arithmetic obeys the CPU's flush-to-zero mode reliably. The rest is flushed
// explicitly.
bool hardware_flushes(Primitive primitive) {
  return kHardwareFlushes && (primitive == Primitive::Add || primitive == Primitive::Sub ||
                              primitive == Primitive::Mul || primitive == Primitive::Div);
}

bool repeats_elements(const Layout& layout) {
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    if (layout.shape[axis] > 1 && layout.strides[axis] == 0) {
      return true;
    }
  }
  return false;
}

}  // namespace

int LoopBuilder::add_register(DType dtype) {
  registers_.push_back({dtype});
  return static_cast<int>(registers_.size()) - 1;
}

int LoopBuilder::add_instruction(BlockKernel kernel, std::span<const int> sources, DType result) {
  const int target = add_register(result);
  const int second = sources[std::min<size_t>(1, sources.size() - 1)];
  instructions_.push_back({kernel, target, {sources.front(), second, sources.back()}});
  return target;
}

int LoopBuilder::load(const TensorRef& ref) {
  loads_.push_back({add_register(ref.dtype), ref.broadcast_to(shape_)});
  return loads_.back().value;
}

void LoopBuilder::store(int value, const TensorRef& ref) {
  stores_.push_back({value, ref});
}

int LoopBuilder::widened(int value) {
  const DType narrow = dtype(value);
  if (narrow == compute_type(narrow)) {
    return value;
  }
  if (registers_[value].widened < 0) {
    const int wide = add_instruction(widen_kernel(narrow), {&value, 1}, compute_type(narrow));
    registers_[value].widened = wide;
  }
  return registers_[value].widened;
}

int LoopBuilder::flushed(int value) {
  if (!flush_denormals_ || !is_float(dtype(value))) {
    return value;
  }
  if (registers_[value].flushed < 0) {
    const int clean = add_instruction(flush_kernel(dtype(value)), {&value, 1}, dtype(value));
    registers_[value].flushed = clean;
    registers_[clean].flushed = clean;
  }
  return registers_[value].flushed;
}

int LoopBuilder::operand(int value) {
  return flushed(widened(value));
}

int LoopBuilder::convert(int value, DType to, bool saturate) {
  if (dtype(value) == to && !flush_denormals_) {
    return value;
  }
  const int wide = operand(value);
  if (dtype(wide) == to) {
    return wide;
  }
  return add_instruction(convert_kernel(dtype(wide), to, saturate), {&wide, 1}, to);
}

int LoopBuilder::apply(const Node& node, std::span<const int> args, DType result) {
  if (node.primitive == Primitive::Select) {
    return add_instruction(select_kernel(result), args, result);
  }
  if (node.primitive == Primitive::Convert) {
    return convert(args[0], result, node.saturate);
  }
  const bool by_hardware = hardware_flushes(node.primitive);
  std::vector<int> sources;
  for (const int arg : args) {
    sources.push_back(by_hardware ? widened(arg) : operand(arg));
  }
  const int wide =
      add_instruction(functor_kernel(node, dtype(args[0])), sources, compute_type(result));
  if (by_hardware) {
    registers_[wide].flushed = wide;
  }
  return convert(wide, result);
}

Shape LoopBuilder::natural_order() const {
  for (const auto* accesses : {&stores_, &loads_}) {
    for (const Access& access : *accesses) {
      if (!repeats_elements(access.ref.layout)) {
        return memory_order(access.ref.layout);
      }
    }
  }
  return memory_order(Layout::row_major(shape_));
}

Loop LoopBuilder::build(const LoopOrder& loop_order, std::optional<int> kept) {
  Loop loop;
  loop.size = element_count(shape_);
  for (const auto& [value, ref] : loads_) {
    const Strided layout(loop_order.arrange(ref.layout), ref.dtype);
    (layout.is_uniform() ? loop.uniforms : loop.loads).push_back({value, ref.buffer, layout});
  }
  loop.instructions = instructions_;
  for (const auto& [value, ref] : stores_) {
    loop.stores.push_back({value, ref.buffer, Strided(loop_order.arrange(ref.layout), ref.dtype),
                           ref.dtype, plan_.scan_when_written(ref), plan_.is_only_scanned(ref)});
  }
  assign_scratch(loop, kept);
  return loop;
}

// A register takes over the scratch memory of one that is no longer read.
void LoopBuilder::assign_scratch(Loop& loop, std::optional<int> kept) const {
  constexpr size_t kNever = SIZE_MAX;
  std::vector<size_t> freed_after(registers_.size(), kNever);
  for (size_t i = 0; i < instructions_.size(); ++i) {
    for (const int source : instructions_[i].sources) {
      freed_after[source] = i;
    }
  }
  for (const Loop::Load& load : loop.uniforms) {
    freed_after[load.target] = kNever;
  }
  for (const Access& store : stores_) {
    freed_after[store.value] = kNever;
  }
  if (kept) {
    freed_after[*kept] = kNever;
  }

  loop.scratch_offsets.resize(registers_.size());
  std::map<int64_t, std::vector<int64_t>> free_by_width;
  const auto assign = [&](int value) {
    const int64_t width = info(dtype(value)).bytes;
    std::vector<int64_t>& free = free_by_width[width];
    if (free.empty()) {
      free.push_back(loop.scratch_bytes);
      loop.scratch_bytes += divide_up(std::min(loop.size, kBlock) * width, 64) * 64;
    }
    loop.scratch_offsets[value] = free.back();
    free.pop_back();
  };
  for (const Access& load : loads_) {
    assign(load.value);
  }
  for (size_t i = 0; i < instructions_.size(); ++i) {
    assign(instructions_[i].target);
    for (const int source : instructions_[i].sources) {
      if (freed_after[source] == i) {
        freed_after[source] = kNever;
        free_by_width[info(dtype(source)).bytes].push_back(loop.scratch_offsets[source]);
      }
    }
  }
}

void LoopBuilder::emit(const Shape& order) {
  if (element_count(shape_) == 0 || stores_.empty()) {
    return;
  }
  LoopOrder loop_order(order);
  for (const auto* accesses : {&stores_, &loads_}) {
    for (const Access& access : *accesses) {
      loop_order.tile_if_transposed(access.ref.layout);
    }
  }
  Loop loop = build(loop_order);
  const std::vector<int> buffers = loop.buffers();
  plan_.add_stage(buffers,
                  [loop = std::move(loop)](const RunContext& context) { loop.run(context); });
}

}  // namespace nanhunt::cpu
