#include "cuda/bodies.h"

#include <cstring>

#include "cuda/primitives.h"
#include "kernels/attributes.h"

namespace nanhunt::cuda {
namespace {

// A value with several readers is computed again for each of them if it is no longer than this.
constexpr int kMostRepeatedSteps = 10;

void require_real(const TensorType& type) {
  if (is_complex(type.dtype)) {
    throw Unsupported("complex numbers");
  }
}

Formula several_steps(Work& work, const Node& node, const TensorType& type,
                      std::span<const Formula> args) {
  switch (node.primitive) {
    case Primitive::Fold:
      return fold(work, args[0], {args[0].shape(), node.strides, node.offset}, type.shape)
          .converted(type.dtype, false);
    case Primitive::Bitcast:
      return bitcast(work, args[0], type);
    case Primitive::Concat:
      return concat(work, args, node.axis(), type.shape);
    case Primitive::Pad:
      return pad(work, args[0], args[1], node.low, type.shape);
    case Primitive::Gather:
      return gather(work, node, args, type.shape);
    case Primitive::Scatter:
      return scatter(work, node, args);
    case Primitive::Nonzero:
      return nonzero(work, node, args[0]);
    case Primitive::Check:
      return check(work, node, args[0]);
    case Primitive::Reduce:
      return reduce(work, args[0], node.axes, node.combine, node.ignore_nan);
    case Primitive::ArgReduce:
      return arg_reduce(work, node, args[0]);
    case Primitive::Scan:
      return scan(work, node, args[0]);
    case Primitive::Argsort:
      return argsort(work, node, args[0]);
    case Primitive::Dot:
      return dot(work, node, args[0], args[1], type.shape);
    case Primitive::Conv:
    case Primitive::ConvInputGrad:
    case Primitive::ConvWeightGrad:
      return convolve(work, node, args[0], args[1], type.shape);
    default:
      throw Unsupported(std::string(info(node.primitive).name));
  }
}

Formula formula_of(Work& work, const Node& node, const TensorType& type,
                   std::span<Formula* const> args) {
  require_real(type);
  if (element_count(type.shape) == 0 && !can_raise(node)) {
    return constant(type.dtype, 0, type.shape);
  }
  if (node.primitive == Primitive::Constant) {
    return Formula::constant(scalar_value(node, type.dtype), type.shape);
  }
  if (node.primitive == Primitive::Iota) {
    return Formula::positions(Layout::row_major(type.shape)).converted(type.dtype, false);
  }
  if (node.primitive == Primitive::View) {
    return work.view(*args[0], {node.shape, node.strides, node.offset});
  }
  if (info(node.primitive).family == Family::Element) {
    return work.element(node, type.dtype, args);
  }
  std::vector<Formula> values;
  values.reserve(args.size());
  for (const Formula* arg : args) {
    values.push_back(*arg);
  }
  return several_steps(work, node, type, values);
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

Counts Tallied::read(std::span<const Word> counters) const {
  if (!is_float(dtype)) {
    return {};
  }
  const std::span<const Word> words = counters.subspan(first, kTallyWords);
  const Tensor largest = Tensor::zeros(dtype, {});
  std::memcpy(largest.memory.get(), &words[kLargestMagnitude], info(dtype).bytes);
  return {static_cast<int64_t>(words[kNanCount]), static_cast<int64_t>(words[kPosInfCount]),
          static_cast<int64_t>(words[kNegInfCount]), largest.at(0)};
}

Tallied write_and_count(Work& work, const Formula& formula, const Tensor& destination) {
  require_real(formula.type());
  const DeviceCounters::Entry entry = work.counters.add(kTallyWords);
  work.write(formula, destination, is_float(formula.dtype()) ? entry.words : Tensor{});
  return {formula.dtype(), entry.first};
}

std::vector<Tallied> queue_body(Work& work, const Body& body, std::span<const Tensor> operands,
                                std::span<const Tensor> destinations) {
  std::vector<int> readers = count_readers(body, !destinations.empty());
  std::vector<Formula> values(body.slot_count());
  std::vector<Tallied> tallies(destinations.size());
  std::vector<Formula*> args;
  for (int slot = 0; slot < body.slot_count(); ++slot) {
    if (readers[slot] < 0) {
      continue;
    }
    if (body.is_input(slot)) {
      require_real(body.type(slot));
      values[slot] = Formula(operands[slot]);
    } else {
      const Node& node = body.node(slot);
      args.clear();
      for (const int arg : node.args) {
        args.push_back(&values[arg]);
      }
      values[slot] = formula_of(work, node, body.type(slot), args);
      for (const int arg : node.args) {
        if (--readers[arg] == 0) {
          values[arg] = {};
        }
      }
    }
    for (size_t i = 0; i < destinations.size(); ++i) {
      if (body.outputs()[i] == slot) {
        tallies[i] = write_and_count(work, values[slot], destinations[i]);
        values[slot] = Formula(destinations[i]);
      }
    }
    if (readers[slot] > 1 && values[slot].step_count() > kMostRepeatedSteps) {
      values[slot] = Formula(work.packed(values[slot]));
    }
  }
  return tallies;
}

Tensor queue_node(Work& work, const Body& body, int slot, std::span<const Tensor> args) {
  std::vector<Formula> values(args.begin(), args.end());
  std::vector<Formula*> places;
  for (Formula& value : values) {
    require_real(value.type());
    places.push_back(&value);
  }
  return work.stored(formula_of(work, body.node(slot), body.type(slot), places));
}

}  // namespace nanhunt::cuda
