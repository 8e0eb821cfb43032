#include "blame/row_claims.h"

#include <algorithm>

namespace nanhunt {

RowClaims::Claim RowClaims::claim_of(const View& view) const {
  if (!from_batch_[view.value]) {
    return {};
  }
  const Layout layout = replay_.trace().layout(view);
  int64_t width = 1;
  for (size_t axis = 0; axis < layout.shape.size(); ++axis) {
    width *= layout.strides[axis] == 0 ? 1 : layout.shape[axis];
  }
  return {width, true, -view.value};
}

void RowClaims::enter(int op) {
  const Trace& trace = replay_.trace();
  const Body* body = trace.body(op) == nullptr ? nullptr : replay_.body(op);
  claims_.assign(body == nullptr ? trace.operands(op).size() : body->slot_count(), {});
  std::ranges::transform(trace.operands(op), claims_.begin(),
                         [&](const View& operand) { return claim_of(operand); });
  const std::vector<bool> flows = body == nullptr ? std::vector<bool>{} : flow_.slots(op, *body);
  for (int slot = 0; slot < std::ssize(flows); ++slot) {
    if (body->is_input(slot) || body->node(slot).args.empty()) {
      claims_[slot].is_forward = claims_[slot].is_forward && !flows[slot];
      continue;
    }
    const Node& node = body->node(slot);
    const int64_t size = element_count(body->type(slot).shape);
    Claim claim = claims_[node.args[strongest(node)]];
    if (claim.width >= 0) {
      claim.width = node.primitive == Primitive::View ? std::min(claim.width, size) : size;
    }
    claims_[slot] = claim;
  }
}

size_t RowClaims::strongest(const Node& node) const {
  const bool leads = info(node.primitive).family != Family::Element;
  if (leads && claims_[node.args[0]].width >= 0) {
    return 0;
  }
  return std::ranges::max_element(node.args, std::less<>(), [&](int arg) { return claims_[arg]; }) -
         node.args.begin();
}

bool RowClaims::follows(const Node& node, size_t arg) const {
  const bool joins = node.primitive == Primitive::Concat ||
                     (node.primitive == Primitive::Scatter && arg < node.first_index());
  return is_from_batch(node.args[arg]) && (joins || arg == strongest(node));
}

int RowClaims::followed_operand() const {
  const auto best = std::max_element(claims_.begin(), claims_.end());
  return best == claims_.end() || best->width < 0 ? kNone
                                                  : static_cast<int>(best - claims_.begin());
}

Mask by_leading_axes(const Mask& marks, const Shape& from, const Shape& to) {
  const int64_t shared = element_count({from.begin(), std::ranges::mismatch(from, to).in1});
  if (shared == 0) {
    return Mask(element_count(to));
  }
  Mask groups(shared);
  merge_through({{shared, element_count(from) / shared}, {1, 0}, 0}, marks, groups);
  return read_through({{shared, element_count(to) / shared}, {1, 0}, 0}, groups);
}

}  // namespace nanhunt
