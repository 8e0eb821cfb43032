#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> infeasible_alignment(RuleContext& context) {
  if (!context.is_birth_at({Primitive::CtcLoss, Primitive::CtcLossGrad})) {
    return std::nullopt;
  }
  const int slot = context.event.place.slot;
  const Tensor& labels = context.values().arg(slot, 1);
  const int64_t row = unravel(context.position, context.values().body().type(slot).shape).front();
  const int64_t frames = context.values().arg(slot, 2).integer_at(row);
  const int64_t length = context.values().arg(slot, 3).integer_at(row);
  const int64_t start = row * labels.shape().back();
  int64_t repeats = 0;
  for (int64_t i = start + 1; i < start + length; ++i) {
    repeats += labels.integer_at(i) == labels.integer_at(i - 1) ? 1 : 0;
  }
  if (length + repeats <= frames) {
    return std::nullopt;
  }
  const std::string blanks =
      repeats == 0 ? "" : cat(" and ", counted(repeats, "blank"), " between repeats");
  return Explanation{
      {.headline = "a CTC target cannot fit its input",
       .label = cat(counted(length, "label"), blanks, " need ", counted(length + repeats, "frame"),
                    ", but there are ", frames),
       .advice =
           "Filter out such samples, subsample the input less, or have the loss count them as 0",
       .details = {{"frames", static_cast<double>(frames)},
                   {"frames_needed", static_cast<double>(length + repeats)}}},
      {}};
}

}  // namespace nanhunt::rules
