#include "blame/finiteness_test.h"

#include <algorithm>

#include "blame/elements.h"

namespace nanhunt {
namespace {

// Besides isfinite, frameworks write such a test as x != x, or as a comparison with Inf.
bool is_finiteness_test(Elements& elements, const Element& flag) {
  if (!elements.is(flag, Primitive::Eq) && !elements.is(flag, Primitive::Ne)) {
    return elements.is(flag, Primitive::IsFinite);
  }
  const std::array sides = {elements.arg(flag, 0), elements.arg(flag, 1)};
  return sides[0].key() == sides[1].key() || std::ranges::any_of(sides, [&](const Element& side) {
           return elements.is_constant(side) && std::isinf(elements.at(side));
         });
}

bool reads_floats_only_to_test(Elements& elements, int op) {
  const Body* body = elements.trace.body(op);
  if (body == nullptr) {
    return false;
  }
  const auto is_float_slot = [&](int slot) { return is_inexact(body->type(slot).dtype); };
  for (int slot = body->input_count(); slot < body->slot_count(); ++slot) {
    if (!is_float_slot(slot) && std::ranges::any_of(body->node(slot).args, is_float_slot) &&
        element_count(body->type(slot).shape) > 0 && !is_finiteness_test(elements, {{op, slot}})) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool only_tests_finiteness(Replay& base, const Replay& changed, int op) {
  const Trace& trace = base.trace();
  Elements elements(base);
  std::vector<int> pending = {op};
  std::unordered_set<int> seen;
  try {
    while (!pending.empty()) {
      const int reader = pending.back();
      pending.pop_back();
      for (const View& operand : trace.operands(reader)) {
        if (is_inexact(trace.type(operand).dtype) || !changed.is_changed(operand.value)) {
          continue;
        }
        const int producer = trace.producer(operand.value);
        if (producer == kNone || !reads_floats_only_to_test(elements, producer)) {
          return false;
        }
        if (seen.insert(producer).second) {
          pending.push_back(producer);
        }
      }
    }
  } catch (const Unavailable&) {
    return false;
  }
  return true;
}

}  // namespace nanhunt
