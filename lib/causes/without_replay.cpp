// The faults that show only when devices or ranks are compared.
#include "causes/causes.h"

namespace nanhunt {

Diagnosis blame_device(const std::string& device, bool is_hardware) {
  return {&info(CauseId::KernelMismatch),
          {{.headline = cat("the op fails on ", device, ", but not in its mathematics"),
            .label = "the two devices differ here",
            .advice = is_hardware ? "Move the training to another device, and have this one tested"
                                  : "Try another device, driver or release of CUDA; the trace "
                                    "holds the operands for a bug report"},
           {}}};
}

Diagnosis blame_sum_across_ranks(DType dtype, double bound) {
  const DTypeInfo& type = info(dtype);
  if (bound < type.largest / 2) {
    return {&info(CauseId::KernelMismatch),
            {{.headline = "a sum across ranks gave NaN or Inf from values too small to overflow",
              .advice = "Suspect the communication library, the network or the hardware"},
             {}}};
  }
  const std::string too_large = cat("a sum across ranks is too large for ", type.name);
  if (is_narrow_float(dtype) && bound <= std::numeric_limits<float>::max()) {
    return {&info(CauseId::LowPrecisionOverflow),
            {{.headline = too_large + ", though finite in float32",
              .advice = "Reduce in float32, or divide by the number of ranks before the sum"},
             {}}};
  }
  return {&info(CauseId::Overflow),
          {{.headline = too_large,
            .advice = "Divide by the number of ranks before the sum, or scale the values down"},
           {}}};
}

}  // namespace nanhunt
