#include "kernels/attributes.h"

#include <limits>

#include "kernels/backend.h"
#include "tensor/error.h"

namespace nanhunt {

Tensor scalar_value(const Node& node, DType dtype) {
  Tensor scalar = Tensor::zeros(dtype, {});
  if (dtype == DType::Bool) {
    *scalar.data<bool>() = node.value != 0.0 || node.integer.value_or(0) != 0;
  } else if (is_integer(dtype) && node.integer) {
    scalar.set_integer(0, *node.integer);
  } else {
    scalar.set(0, node.value);
  }
  return scalar;
}

Tensor empty_reduction(Combine combine, DType dtype) {
  Tensor scalar = Tensor::zeros(dtype, {});
  if (combine == Combine::Sum || combine == Combine::Prod) {
    scalar.set(0, combine == Combine::Sum ? 0 : 1);
    return scalar;
  }
  const bool highest = combine == Combine::Min;
  visit_dtype(dtype, [&]<typename T>(std::type_identity<T>) {
    if constexpr (std::is_integral_v<T>) {
      using Limits = std::numeric_limits<T>;
      *scalar.data<T>() = highest ? Limits::max() : Limits::lowest();
    } else {
      const double limit = dtype == DType::Float8E4M3 ? info(dtype).largest : HUGE_VAL;
      scalar.set(0, highest ? limit : -limit);
    }
  });
  return scalar;
}

int64_t resolve_index(const Node& node, int64_t index, int64_t length) {
  const int64_t wrapped = node.wrap && index < 0 ? index + length : index;
  if (wrapped >= 0 && wrapped < length) {
    return wrapped;
  }
  if (node.out_of_range == OutOfRange::Raise) {
    throw KernelFault(KernelFault::Kind::BadIndex,
                      cat("the index ", index, " is out of range for an axis of size ", length));
  }
  if (node.out_of_range == OutOfRange::Clamp) {
    return wrapped < 0 ? 0 : length - 1;
  }
  return kNoIndex;
}

CtcSequence ctc_sequence(const Node& node, std::span<const Tensor> args, int64_t number) {
  const auto checked = [](const char* what, int64_t value, int64_t most) {
    if (value < 0 || value > most) {
      throw KernelFault(KernelFault::Kind::BadIndex,
                        cat("the ", what, " ", value, " is not between 0 and ", most));
    }
    return value;
  };
  const Shape& scores = args[0].shape();
  const int64_t width = args[1].shape()[1];
  CtcSequence sequence{checked("input length", args[2].integer_at(number), scores[1]),
                       {node.blank}};
  const int64_t length = checked("target length", args[3].integer_at(number), width);
  for (int64_t i = 0; i < length; ++i) {
    const int64_t label = checked("label", args[1].integer_at(number * width + i), scores[2] - 1);
    sequence.states.insert(sequence.states.end(), {label, node.blank});
  }
  return sequence;
}

void require_recorded_size(const Node& node, int64_t found) {
  if (found != node.shape[0]) {
    throw KernelFault(
        KernelFault::Kind::ChangedSize,
        cat("a mask selects ", found, " elements, but ", node.shape[0], " were recorded"));
  }
}

}  // namespace nanhunt
