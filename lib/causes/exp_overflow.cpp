#include "causes/rules.h"

namespace nanhunt::rules {

std::optional<Explanation> exp_overflow(Scene& scene) {
  using enum Primitive;
  // 10 ** x is exp by another name.
  const bool has_own_base = scene.is_birth_at({Pow}) && scene.overflowed() &&
                            is_constant(scene.replay, scene.arg_place(0)) &&
                            scene.arg(0).real() > 1;
  if (!has_own_base && !(scene.is_birth() && scene.maths().overflow == Overflow::Exponential)) {
    return std::nullopt;
  }
  const size_t exponent = has_own_base ? 1 : 0;
  const double limit =
      std::log(info(scene.dtype()).largest) / (has_own_base ? std::log(scene.arg(0).real()) : 1);
  Explanation explanation{
      .headline = "exp of a large number overflows",
      .label = scene.what_happened(),
      .advice =
          "Subtract the maximum before exp, or use the framework's softmax, logsumexp, sigmoid or "
          "softplus",
      .notes = {cat("in ", info(scene.dtype()).name, ", it overflows for exponents above ",
                    number(limit))},
      .details = {{"argument", scene.arg(exponent).real()}, {"limit", limit}}};
  if (!scene.in_gradient()) {
    add_stable_forms(explanation.repairs, scene.trace, scene.op);
    const std::string what = "the input of " + plain_name(scene.trace, scene.op);
    for (const double bound : {std::floor(limit * 0.9), std::floor(limit / 5)}) {
      const double low = scene.is(Sinh) || scene.is(Cosh) ? -bound : -HUGE_VAL;
      add_clamp(explanation.repairs, scene.trace, scene.op, scene.operand_of_arg(exponent), what,
                low, bound);
    }
  }
  return explanation;
}

}  // namespace nanhunt::rules
