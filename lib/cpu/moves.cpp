// The primitives that rearrange elements without indexes.
#include <cstdlib>
#include <numeric>

#include "cpu/block_kernels.h"
#include "cpu/kernel_call.h"
#include "cpu/strided.h"
#include "kernels/backend.h"

namespace nanhunt::cpu {
namespace {

// Adds the elements to the result's buffer at `targets`, in row-major order.
void add_at(const Tensor& elements, const Layout& targets, const Tensor& result) {
  const ScatterKernel add = scatter_kernel(Combine::Sum, false, elements.dtype);
  const Strided source(elements.layout, elements.dtype);
  const Strided target(targets, DType::Int64);
  std::byte* block = thread_scratch(kBlock * source.element_bytes());
  std::array<int64_t, kBlock> positions;
  for (int64_t start = 0; start < elements.size(); start += kBlock) {
    const int64_t count = std::min(kBlock, elements.size() - start);
    int64_t* next = positions.data();
    target.for_each_run(start, count, [&](int64_t position, int64_t length) {
      for (int64_t i = 0; i < length; ++i) {
        *next++ = position + i * target.step();
      }
    });
    add(result.memory.get(), positions.data(),
        source.fetch(elements.memory.get(), start, count, block), count, 1);
  }
}

}  // namespace

TensorRef plan_iota(const KernelCall& call) {
  TensorRef result = call.packed_result(DType::Int64);
  call.plan.add_kernel({}, result, [](ThreadPool&, auto, const Tensor& numbers) {
    std::iota(numbers.data<int64_t>(), numbers.data<int64_t>() + numbers.size(), int64_t{0});
  });
  return result;
}

TensorRef plan_view(const KernelCall& call) {
  const TensorRef& source = call.args[0];
  Layout view{call.node.shape, call.node.strides, call.node.offset};
  if (auto composed = source.layout.compose(view)) {
    return source.with_layout(std::move(*composed));
  }
  if (view.is_row_major() && view.size() == source.size()) {
    TensorRef result = call.packed_result(source.dtype);
    const Layout unshaped{source.shape(), row_major_strides(source.shape()), result.layout.offset};
    copy(call.plan, source, result.with_layout(unshaped));
    return result;
  }
  const TensorRef elements = packed(call.plan, source, source.dtype);
  view.offset += elements.layout.offset;
  return elements.with_layout(std::move(view));
}

TensorRef plan_fold(const KernelCall& call) {
  const TensorRef& source = call.args[0];
  Layout targets{source.shape(), call.node.strides, call.node.offset};
  const bool sums = may_overlap(targets);
  TensorRef result = call.packed_result(sums ? compute_type(source.dtype) : source.dtype);
  targets.offset += result.layout.offset;
  if (sums || source.size() < result.size()) {
    copy(call.plan, zeros(call.plan, result.dtype, {}), result);
  }
  if (!sums) {
    copy(call.plan, source, result.with_layout(targets));
    return result;
  }
  call.plan.add_kernel(
      {converted(call.plan, source, result.dtype)}, result,
      [targets](ThreadPool&, auto args, const Tensor& total) { add_at(args[0], targets, total); });
  return result;
}

TensorRef plan_bitcast(const KernelCall& call) {
  const TensorRef& source = call.args[0];
  // Not every byte is a bool, so those are converted.
  const DType dtype = call.type.dtype == DType::Bool ? DType::UInt8 : call.type.dtype;
  const Layout result = Layout::row_major(call.type.shape);
  // Only a fresh buffer is sure to be aligned for a type of another width.
  const bool same_width = info(dtype).bytes == info(source.dtype).bytes;
  if (const auto reshaped = same_width ? source.layout.compose(result) : std::nullopt) {
    return {source.buffer, dtype, *reshaped};
  }
  const TensorRef bytes = call.plan.temporary(source.dtype, source.shape());
  copy(call.plan, source, bytes);
  return {bytes.buffer, dtype, result};
}

TensorRef plan_concat(const KernelCall& call) {
  TensorRef result = call.result();
  const int64_t axis = call.node.axis();
  int64_t start = 0;
  for (const TensorRef& part : call.args) {
    copy(call.plan, part,
         result.with_layout(sliced(result.layout, axis, start, part.shape()[axis])));
    start += part.shape()[axis];
  }
  return result;
}

TensorRef plan_pad(const KernelCall& call) {
  if (call.args[0].shape() == call.type.shape) {
    return call.args[0];
  }
  TensorRef result = call.result();
  pad_into(call.plan, call.args[0], call.args[1], call.node.low, result);
  return result;
}

TensorRef plan_check(const KernelCall& call) {
  const TensorRef& flags = call.args[0];
  call.plan.add_stage({flags.buffer},
                      [flags, message = call.node.message](const RunContext& context) {
                        for_each_position(flags.layout, [&](int64_t position) {
                          if (context.buffers[flags.buffer][position] == std::byte{0}) {
                            throw KernelFault(KernelFault::Kind::FailedCheck, message);
                          }
                        });
                      });
  return flags;
}

}  // namespace nanhunt::cpu
