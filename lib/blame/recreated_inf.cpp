#include "blame/recreated_inf.h"

#include <algorithm>

namespace nanhunt {
namespace {

constexpr uint8_t kFromFinite = 8;

// Calls visit(dependence, argument slot) for the arguments that the operand reaches.
template <typename Visit>
void for_reached_args(BodyValues& values, int slot, const std::vector<Mask>& reach, Visit visit) {
  const std::vector<int>& args = values.body().node(slot).args;
  for (size_t arg = 0; arg < args.size(); ++arg) {
    if (!reach[args[arg]].empty()) {
      visit(Dependence(values, slot, arg, false), args[arg]);
    }
  }
}

}  // namespace

std::optional<RecreatedInf> find_recreated_inf(BodyValues& values, int slot, int operand,
                                               const Mask& marks) {
  const Body& body = values.body();
  const Primitive primitive = body.node(slot).primitive;
  const bool may_recreate = (primitive == Primitive::Log || primitive == Primitive::Div) &&
                            has_node(&body, Primitive::Exp);
  if (!may_recreate || values.replay().backend().scan(values.at(operand)).neginf == 0) {
    return std::nullopt;
  }

  // Forward from the operand: which classes of its elements does each inner element come from?
  std::vector<Mask> reach(slot + 1);
  reach[operand] = classify(values.at(operand));
  std::ranges::replace(reach[operand], uint8_t{kFinite}, kFromFinite);
  for (int next = body.input_count(); next <= slot; ++next) {
    for_reached_args(values, next, reach, [&](const Dependence& dependence, int from) {
      merge(dependence.forward(reach[from]), reach[next]);
    });
  }

  // Keep the marked elements that come from -Inf alone, and carry their marks back.
  std::vector<Mask> back(slot + 1);
  for (size_t i = 0; i < reach[slot].size(); ++i) {
    back[slot].push_back(reach[slot][i] == kNegInf ? marks[i] : 0);
  }
  if (!any(back[slot])) {
    return std::nullopt;
  }
  for (int next = slot; next >= body.input_count(); --next) {
    if (!back[next].empty()) {
      for_reached_args(values, next, reach, [&](const Dependence& dependence, int from) {
        merge(dependence.backward(back[next]), back[from]);
      });
    }
  }
  return RecreatedInf{std::move(back[slot]), std::move(back[operand])};
}

}  // namespace nanhunt
