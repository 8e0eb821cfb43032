#include "cpu/kernel_call.h"

#include <stdexcept>

#include "kernels/attributes.h"

namespace nanhunt::cpu {

TensorRef KernelCall::result() const {
  return target ? *target : plan.temporary(type.dtype, type.shape);
}

TensorRef KernelCall::packed_result(DType dtype) const {
  if (target && target->dtype == dtype && target->layout.is_row_major()) {
    return *target;
  }
  return plan.temporary(dtype, type.shape);
}

TensorRef plan_call(const KernelCall& call) {
  switch (call.node.primitive) {
    case Primitive::Constant:
      return call.plan.constant(scalar_value(call.node, call.type.dtype))
          .broadcast_to(call.type.shape);
    case Primitive::Iota:
      return plan_iota(call);
    case Primitive::View:
      return plan_view(call);
    case Primitive::Fold:
      return plan_fold(call);
    case Primitive::Bitcast:
      return plan_bitcast(call);
    case Primitive::Concat:
      return plan_concat(call);
    case Primitive::Pad:
      return plan_pad(call);
    case Primitive::Gather:
      return plan_gather(call);
    case Primitive::Scatter:
      return plan_scatter(call);
    case Primitive::Nonzero:
      return plan_nonzero(call);
    case Primitive::ArgReduce:
      return plan_arg_reduce(call);
    case Primitive::Scan:
      return plan_scan(call);
    case Primitive::Argsort:
      return plan_argsort(call);
    case Primitive::Dot:
      return plan_dot(call);
    case Primitive::Conv:
      return plan_conv(call);
    case Primitive::ConvInputGrad:
      return plan_conv_input_grad(call);
    case Primitive::ConvWeightGrad:
      return plan_conv_weight_grad(call);
    case Primitive::Cholesky:
    case Primitive::TriangularSolve:
    case Primitive::Lu:
    case Primitive::Qr:
    case Primitive::Eigh:
    case Primitive::Svd:
      return plan_matrix(call);
    case Primitive::CtcLoss:
    case Primitive::CtcLossGrad:
      return plan_ctc(call);
    case Primitive::Fft:
      return plan_fft(call);
    case Primitive::Check:
      return plan_check(call);
    default:
      throw std::logic_error("the primitive has no CPU kernel");
  }
}

}  // namespace nanhunt::cpu
