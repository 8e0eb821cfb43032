// An epsilon that is too small for the type, and so guards nothing.
#include <algorithm>

#include "audit/traps.h"

namespace nanhunt::traps {
namespace {

constexpr size_t kMostOperands = 3;

struct Epsilon {
  int slot;     // The sum or the maximum.
  int guarded;  // The slot that it is to keep from 0.
  double value;
  DType dtype;
};

std::optional<Epsilon> find_lost_epsilon(const Auditor& auditor, int op) {
  const Body& body = *auditor.trace.body(op);
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    const Node& node = body.node(slot);
    if (node.primitive != Primitive::Add && node.primitive != Primitive::Max) {
      continue;
    }
    // The sum may be taken in float32, and rounded right after.
    DType dtype = body.type(slot).dtype;
    for (const Node& later : body.nodes()) {
      if (later.primitive == Primitive::Convert && later.args[0] == slot &&
          is_narrow_float(later.dtype)) {
        dtype = later.dtype;
      }
    }
    for (size_t arg = 0; arg < 2 && is_narrow_float(dtype); ++arg) {
      const Node* source = source_of_arg(auditor.base, {op, slot}, arg).node;
      if (source != nullptr && source->primitive == Primitive::Constant &&
          source->value.real() > 0 && round_to(dtype, source->value.real()) == 0) {
        return Epsilon{slot, node.args[1 - arg], source->value.real(), dtype};
      }
    }
  }
  return std::nullopt;
}

bool triggers(Auditor& auditor, int op, const Epsilon& epsilon, const View& operand,
              bool whole_row) {
  Layout part = auditor.trace.layout(operand);
  if (part.size() == 0 || !auditor.varies[operand.value] ||
      !auditor.ranges[operand.value].holds(0)) {
    return false;
  }
  std::fill(part.shape.begin(), part.shape.end() - (whole_row && !part.shape.empty() ? 1 : 0), 1);
  Perturbation perturbation = auditor.perturbation(operand.value, part, [](double) { return 0; });
  perturbation.description =
      cat(whole_row ? "a row" : "an element", " of ", auditor.name_of(operand.value), " is 0");

  Replay changed = auditor.preview(perturbation);
  const auto is_lost = [&](double sum) { return round_to(epsilon.dtype, sum) == 0; };
  BodyValues values(changed, op);
  if (!values.in_any_block(
          [&] { return std::ranges::any_of(values.at(epsilon.slot).values(), is_lost); })) {
    return false;
  }
  Finding* finding = auditor.confirm(perturbation, {CauseId::LowPrecisionUnderflow});
  if (finding != nullptr && finding->details.emplace("epsilon", epsilon.value).second) {
    finding->notes.push_back(
        cat("the epsilon ", number(epsilon.value), " is 0 in ", info(epsilon.dtype).name));
  }
  return finding != nullptr;
}

}  // namespace

void lost_epsilon(Auditor& auditor) {
  const Trace& trace = auditor.trace;
  for (const int op :
       auditor.calls([&](int call) { return find_lost_epsilon(auditor, call).has_value(); })) {
    const std::optional<Epsilon> epsilon = find_lost_epsilon(auditor, op);
    if (!epsilon) {
      continue;
    }
    const auto operands = trace.operands(op);
    if (const int operand = operand_behind(*trace.body(op), epsilon->guarded); operand != kNone) {
      triggers(auditor, op, *epsilon, operands[operand], false);
      continue;
    }
    // The guarded value is computed inside the op, as a norm is, so set a row of its input to 0.
    for (const View& operand : operands.first(std::min(operands.size(), kMostOperands))) {
      if (triggers(auditor, op, *epsilon, operand, true)) {
        break;
      }
    }
  }
}

}  // namespace nanhunt::traps
