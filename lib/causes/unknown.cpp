#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> unknown(RuleContext& context) {
  if (context.event.kind == Event::Kind::Raise && context.trace.is_raising_test(context.op)) {
    return Explanation{{.headline = "a check of a value raised an error",
                        .label = "tests the value",
                        .advice = "The error's message says what was refused"},
                       {}};
  }
  if (context.event.kind == Event::Kind::Raise) {
    return Explanation{{.headline = "an op raised an error",
                        .label = "raised here",
                        .advice = "The framework's message says what it refused"},
                       {}};
  }
  if (context.op != kNone && context.site().kind == OpKind::External) {
    return Explanation{
        {.headline = "NaN or Inf was written out of the recorder's sight",
         .label = "first reads the tensor after the write",
         .advice = "Look at what writes to this tensor's memory before this line: NumPy, an "
                   "extension, a custom kernel, or code outside the recorded step"},
        {}};
  }
  if (context.op != kNone && context.site().kind == OpKind::Opaque) {
    const bool became_nan = context.event.kind == Event::Kind::InfToNan;
    return Explanation{
        {.headline = "NaN or Inf was born in an op that nanhunt cannot look into",
         .label = became_nan ? "gave NaN from operands that held only deliberate infinities"
                             : "gave NaN or Inf from finite operands",
         .advice = cat("See its operands with `nanhunt show --op ", context.op, "`")},
        {}};
  }
  if (context.is_birth_at({Primitive::Constant}) && std::isnan(context.result().real())) {
    return Explanation{{.headline = "a NaN that was written on purpose is computed with",
                        .label = "fills in NaN",
                        .advice = "Overwrite the fill or mask it out before it is read"},
                       {}};
  }
  return Explanation{{.headline = "NaN or Inf was born here, for no reason that nanhunt knows",
                      .label = context.what_happened(),
                      .advice = cat("See its operands with `nanhunt show --op ", context.op, "`")},
                     {}};
}

}  // namespace nanhunt::rules
