#include "audit/layers.h"

#include "blame/structure.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

// The parameter that an argument merely views or converts, or kNone.
int parameter_behind(const Replay& replay, const Place& place, size_t arg) {
  const Source source = source_of_arg(replay, place, arg);
  if (source.node != nullptr || source.value == kNone || !replay.trace().is_leaf(source.value)) {
    return kNone;
  }
  const Input* input = input_of(replay.trace(), source.value);
  return input != nullptr && input->role == InputRole::Parameter ? source.value : kNone;
}

// A lookup may select a filler for bad indexes.
bool is_affine(const Body& body) {
  using enum Primitive;
  return !has_node(&body, [&](const Node& node) {
    const Family family = info(node.primitive).family;
    return family != Family::Source && family != Family::Move && family != Family::Product &&
           is_inexact(body.type(node.args.back()).dtype) && node.primitive != Add &&
           node.primitive != Convert && node.primitive != Select;
  });
}

int weights_in(const Replay& replay, int op) {
  const Body* body = op == kNone ? nullptr : replay.trace().body(op);
  if (body == nullptr || !is_affine(*body)) {
    return kNone;
  }
  for (int slot = body->input_count(); slot < body->slot_count(); ++slot) {
    const Primitive primitive = body->node(slot).primitive;
    const size_t factors = info(primitive).family == Family::Product ? 2
                           : primitive == Primitive::Gather          ? 1
                                                                     : 0;
    for (size_t arg = 0; arg < factors; ++arg) {
      if (const int weights = parameter_behind(replay, {op, slot}, arg); weights != kNone) {
        return weights;
      }
    }
  }
  return kNone;
}

}  // namespace

int weights_of_layer(const Replay& replay, int op) {
  const int weights = weights_in(replay, op);
  const Body* body = replay.trace().body(op);
  if (weights != kNone || body == nullptr || body->outputs().size() != 1 || !is_affine(*body)) {
    return weights;
  }
  const Source sum = source_of(replay, {op, body->outputs().front()});
  if (sum.node == nullptr || sum.place.op != op || sum.node->primitive != Primitive::Add) {
    return kNone;
  }
  for (size_t bias = 0; bias < 2; ++bias) {
    if (parameter_behind(replay, sum.place, bias) != kNone) {
      return weights_in(replay, source_of_arg(replay, sum.place, 1 - bias).place.op);
    }
  }
  return kNone;
}

}  // namespace nanhunt
