// Planning one primitive that is not fused into a loop.
#pragma once

#include <optional>

#include "cpu/copies.h"
#include "graph/body.h"

namespace nanhunt::cpu {

struct KernelCall {
  Plan& plan;
  const Node& node;
  std::vector<TensorRef> args;
  const TensorType& type;
  // Where in a destination the result must end up, if it is an output. Writing it there directly
  // saves a copy.
  std::optional<TensorRef> target;

  // `target`, or else a new temporary.
  TensorRef result() const;
  // `target` if it is row-major and of that type, or else such a temporary.
  TensorRef packed_result(DType dtype) const;
};

// Each adds its stages to the plan and gives its result, which may still have a wider type.
TensorRef plan_call(const KernelCall& call);
TensorRef plan_iota(const KernelCall& call);
TensorRef plan_view(const KernelCall& call);
TensorRef plan_fold(const KernelCall& call);
TensorRef plan_bitcast(const KernelCall& call);
TensorRef plan_concat(const KernelCall& call);
TensorRef plan_pad(const KernelCall& call);
TensorRef plan_gather(const KernelCall& call);
TensorRef plan_scatter(const KernelCall& call);
TensorRef plan_nonzero(const KernelCall& call);
TensorRef plan_arg_reduce(const KernelCall& call);
TensorRef plan_scan(const KernelCall& call);
TensorRef plan_argsort(const KernelCall& call);
TensorRef plan_dot(const KernelCall& call);
TensorRef plan_conv(const KernelCall& call);
TensorRef plan_conv_input_grad(const KernelCall& call);
TensorRef plan_conv_weight_grad(const KernelCall& call);
TensorRef plan_matrix(const KernelCall& call);
TensorRef plan_ctc(const KernelCall& call);
TensorRef plan_fft(const KernelCall& call);
TensorRef plan_check(const KernelCall& call);

}  // namespace nanhunt::cpu
