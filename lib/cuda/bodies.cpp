#include "cuda/bodies.h"

#include <cstring>

#include "cuda/primitives.h"
#include "kernels/attributes.h"

namespace nanhunt::cuda {
namespace {

// A value with several readers is recomputed for each if it takes no more instructions than this.
constexpr int kMostRepeatedInstructions = 10;

void require_real(const TensorType& type) {
  if (is_complex(type.dtype)) {
    throw Unsupported("complex numbers");
  }
}

LazyTensor queue_structured(KernelQueue& queue, const Node& node, const TensorType& type,
                            std::span<const LazyTensor> args) {
  switch (node.primitive) {
    case Primitive::Fold:
      return fold(queue, args[0], {args[0].shape(), node.strides, node.offset}, type.shape)
          .converted(type.dtype, false);
    case Primitive::Bitcast:
      return bitcast(queue, args[0], type);
    case Primitive::Concat:
      return concat(queue, args, node.axis(), type.shape);
    case Primitive::Pad:
      return pad(queue, args[0], args[1], node.low, type.shape);
    case Primitive::Gather:
      return gather(queue, node, args, type.shape);
    case Primitive::Scatter:
      return scatter(queue, node, args);
    case Primitive::Nonzero:
      return nonzero(queue, node, args[0]);
    case Primitive::Check:
      return check(queue, node, args[0]);
    case Primitive::Reduce:
      return reduce(queue, args[0], node.axes, node.combine, node.ignore_nan);
    case Primitive::ArgReduce:
      return arg_reduce(queue, node, args[0]);
    case Primitive::Scan:
      return scan(queue, node, args[0]);
    case Primitive::Argsort:
      return argsort(queue, node, args[0]);
    case Primitive::Dot:
      return dot(queue, node, args[0], args[1], type.shape);
    case Primitive::Conv:
    case Primitive::ConvInputGrad:
    case Primitive::ConvWeightGrad:
      return convolve(queue, node, args[0], args[1], type.shape);
    default:
      throw Unsupported(std::string(info(node.primitive).name));
  }
}

LazyTensor lazy_result(KernelQueue& queue, const Node& node, const TensorType& type,
                       std::span<LazyTensor* const> args) {
  require_real(type);
  if (element_count(type.shape) == 0 && !can_raise(node)) {
    return constant(type.dtype, 0, type.shape);
  }
  if (node.primitive == Primitive::Constant) {
    return LazyTensor::constant(scalar_value(node, type.dtype), type.shape);
  }
  if (node.primitive == Primitive::Iota) {
    return LazyTensor::positions(Layout::row_major(type.shape)).converted(type.dtype, false);
  }
  if (node.primitive == Primitive::View) {
    return queue.view(*args[0], {node.shape, node.strides, node.offset});
  }
  if (info(node.primitive).family == Family::Element) {
    return queue.element(node, type.dtype, args);
  }
  std::vector<LazyTensor> values;
  values.reserve(args.size());
  for (const LazyTensor* arg : args) {
    values.push_back(*arg);
  }
  return queue_structured(queue, node, type, values);
}

// For each slot, how many of the nodes that must run read it; or -1 if it need not run itself.
std::vector<int> count_readers(const Body& body, bool with_outputs) {
  std::vector<int> readers(body.slot_count(), -1);
  for (const int slot : body.outputs()) {
    readers[slot] = with_outputs ? 0 : -1;
  }
  for (int slot = body.slot_count() - 1; slot >= body.input_count(); --slot) {
    if (readers[slot] >= 0 || can_raise(body.node(slot))) {
      readers[slot] = std::max(readers[slot], 0);
      for (const int arg : body.node(slot).args) {
        readers[arg] = std::max(readers[arg], 0) + 1;
      }
    }
  }
  return readers;
}

}  // namespace

Counts PendingCounts::read(std::span<const Word> counters) const {
  if (!is_float(dtype)) {
    return {};
  }
  const std::span<const Word> words = counters.subspan(first, kTallyWords);
  const Tensor largest = Tensor::zeros(dtype, {});
  std::memcpy(largest.memory.get(), &words[kLargestMagnitude], info(dtype).bytes);
  return {static_cast<int64_t>(words[kNanCount]), static_cast<int64_t>(words[kPosInfCount]),
          static_cast<int64_t>(words[kNegInfCount]), largest.at(0)};
}

PendingCounts write_and_count(KernelQueue& queue, const LazyTensor& lazy,
                              const Tensor& destination) {
  require_real(lazy.type());
  const DeviceCounters::Entry entry = queue.counters.add(kTallyWords);
  queue.write(lazy, destination, is_float(lazy.dtype()) ? entry.words : Tensor{});
  return {lazy.dtype(), entry.first};
}

std::vector<PendingCounts> queue_body(KernelQueue& queue, const Body& body,
                                      std::span<const Tensor> operands,
                                      std::span<const Tensor> destinations) {
  std::vector<int> readers = count_readers(body, !destinations.empty());
  std::vector<LazyTensor> values(body.slot_count());
  std::vector<PendingCounts> pending_counts(destinations.size());
  std::vector<LazyTensor*> args;
  for (int slot = 0; slot < body.slot_count(); ++slot) {
    if (readers[slot] < 0) {
      continue;
    }
    if (body.is_input(slot)) {
      require_real(body.type(slot));
      values[slot] = LazyTensor(operands[slot]);
    } else {
      const Node& node = body.node(slot);
      args.clear();
      for (const int arg : node.args) {
        args.push_back(&values[arg]);
      }
      values[slot] = lazy_result(queue, node, body.type(slot), args);
      for (const int arg : node.args) {
        if (--readers[arg] == 0) {
          values[arg] = {};
        }
      }
    }
    for (size_t i = 0; i < destinations.size(); ++i) {
      if (body.outputs()[i] == slot) {
        pending_counts[i] = write_and_count(queue, values[slot], destinations[i]);
        values[slot] = LazyTensor(destinations[i]);
      }
    }
    if (readers[slot] > 1 && values[slot].instruction_count() > kMostRepeatedInstructions) {
      values[slot] = LazyTensor(queue.packed(values[slot]));
    }
  }
  return pending_counts;
}

Tensor queue_node(KernelQueue& queue, const Body& body, int slot, std::span<const Tensor> args) {
  std::vector<LazyTensor> values(args.begin(), args.end());
  std::vector<LazyTensor*> pointers;
  for (LazyTensor& value : values) {
    require_real(value.type());
    pointers.push_back(&value);
  }
  return queue.stored(lazy_result(queue, body.node(slot), body.type(slot), pointers));
}

}  // namespace nanhunt::cuda
