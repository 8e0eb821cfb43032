#include "blame/row_arguments.h"

#include <algorithm>

namespace nanhunt {

RowArguments::Priority RowArguments::priority_of(const View& view) const {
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

void RowArguments::enter(int op) {
  const Trace& trace = replay_.trace();
  const Body* body = trace.body(op) == nullptr ? nullptr : replay_.body(op);
  priorities_.assign(body == nullptr ? trace.operands(op).size() : body->slot_count(), {});
  std::ranges::transform(trace.operands(op), priorities_.begin(),
                         [&](const View& operand) { return priority_of(operand); });
  const std::vector<bool> flows = body == nullptr ? std::vector<bool>{} : flow_.slots(op, *body);
  for (int slot = 0; slot < std::ssize(flows); ++slot) {
    if (body->is_input(slot) || body->node(slot).args.empty()) {
      priorities_[slot].is_forward = priorities_[slot].is_forward && !flows[slot];
      continue;
    }
    const Node& node = body->node(slot);
    const int64_t size = element_count(body->type(slot).shape);
    Priority priority = priorities_[node.args[best_argument(node)]];
    if (priority.width >= 0) {
      priority.width = node.primitive == Primitive::View ? std::min(priority.width, size) : size;
    }
    priorities_[slot] = priority;
  }
}

size_t RowArguments::best_argument(const Node& node) const {
  const bool leads = info(node.primitive).family != Family::Element;
  if (leads && priorities_[node.args[0]].width >= 0) {
    return 0;
  }
  return std::ranges::max_element(node.args, std::less<>(),
                                  [&](int arg) { return priorities_[arg]; }) -
         node.args.begin();
}

bool RowArguments::follows(const Node& node, size_t arg) const {
  const bool joins = node.primitive == Primitive::Concat ||
                     (node.primitive == Primitive::Scatter && arg < node.first_index());
  return is_from_batch(node.args[arg]) && (joins || arg == best_argument(node));
}

int RowArguments::followed_operand() const {
  const auto best = std::max_element(priorities_.begin(), priorities_.end());
  return best == priorities_.end() || best->width < 0
             ? kNone
             : static_cast<int>(best - priorities_.begin());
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
