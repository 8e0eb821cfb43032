#include "blame/zeros.h"

#include <algorithm>

namespace nanhunt {
namespace {

// Follows a zero back to each argument whose contributing elements were all zero.
class ZeroWalk : public ElementWalk {
 public:
  using ElementWalk::ElementWalk;

 protected:
  // Gives the marks that no eligible argument explains: those zeros are made at this node.
  Mask follow_zeros(BodyValues& values, int slot, const Mask& marks,
                    const std::function<bool(int arg_slot)>& eligible) {
    constexpr uint8_t kZero = 1;
    constexpr uint8_t kOther = 2;
    const Node& node = values.body().node(slot);
    const bool first_only = node.primitive == Primitive::Div || node.primitive == Primitive::Pow;
    Mask unexplained = marks;
    for (size_t arg = 0; arg < (first_only ? 1 : node.args.size()); ++arg) {
      if (!is_inexact(values.body().type(node.args[arg]).dtype) || !eligible(node.args[arg])) {
        continue;
      }
      Mask kinds = zero_elements(values.arg(slot, arg));
      for (uint8_t& kind : kinds) {
        kind = kind != 0 ? kZero : kOther;
      }
      const Dependence dependence(values, slot, arg);
      Mask explained = dependence.forward(kinds);
      for (size_t i = 0; i < marks.size(); ++i) {
        explained[i] = marks[i] != 0 && explained[i] == kZero ? 1 : 0;
        unexplained[i] = explained[i] != 0 ? 0 : unexplained[i];
      }
      follow(node.args[arg], dependence.backward(std::move(explained)));
    }
    return unexplained;
  }
};

class ZeroOriginWalk : public ZeroWalk {
 public:
  using ZeroWalk::ZeroWalk;

  std::vector<ZeroOrigin> origins;

 private:
  void visit_node(BodyValues& values, int slot, Mask marks) override {
    const Mask made_here = follow_zeros(values, slot, marks, [](int) { return true; });
    if (any(made_here)) {
      origins.push_back({values.place(slot), first_marked(made_here)});
    }
  }
};

class SelectionWalk : public ZeroWalk {
 public:
  SelectionWalk(Replay& replay, const GradientFlow& flow) : ZeroWalk(replay), flow_(flow) {}

  int selection() const { return other_origin_ ? kNone : selection_; }

 private:
  bool enter(int op, std::vector<Mask>& /*marks*/) override {
    if (const Body* body = replay().body(op)) {
      flows_ = flow_.slots(op, *body);
    }
    return !other_origin_;
  }

  void visit_stored(int /*op*/, const std::vector<Mask>& /*marks*/) override {
    other_origin_ = true;
  }

  void visit_node(BodyValues& values, int slot, Mask marks) override {
    if (!any(follow_zeros(values, slot, marks, [&](int arg) { return flows_[arg]; }))) {
      return;
    }
    const int written = written_selection(values, slot);
    other_origin_ = other_origin_ || written == kNone;
    if (selection_ == kNone) {
      selection_ = written;
    }
  }

  // The user's selection whose gradient op makes this zero, or kNone.
  int written_selection(BodyValues& values, int slot) const {
    const int op = values.op();
    const int forward = trace().ops[op].forward;
    if (trace().site(op).gradient != Gradient::Rule) {
      return kNone;
    }
    if (forward == kNone) {  // A slice is no op, so its gradient has nothing to link to.
      return is_selection(trace(), op) ? op : kNone;
    }
    if (trace().site(forward).phase != Phase::Forward) {
      return kNone;
    }
    if (is_selection(trace(), forward)) {
      return forward;
    }
    const Node& node = values.body().node(slot);
    if (is_plain_product(trace(), forward) && node.primitive == Primitive::Mul) {
      const bool masks = std::ranges::any_of(node.args, [&](int factor) {
        return !flows_[factor] && operand_behind(values.body(), factor) != kNone &&
               is_mask(values, factor) && any(zero_elements(values.at(factor)));
      });
      return masks ? forward : kNone;
    }
    return kNone;
  }

  const GradientFlow& flow_;
  std::vector<bool> flows_;
  int selection_ = kNone;
  bool other_origin_ = false;
};

}  // namespace

std::vector<ZeroOrigin> origins_of_zero(Replay& replay, const Place& place, int64_t position) {
  ZeroOriginWalk walk(replay);
  walk.mark(place, only(position, element_count(part_at(replay, place).shape)));
  walk.run();
  return walk.origins;
}

int selection_behind(Replay& replay, const GradientFlow& flow, const Place& place,
                     const Mask& zeros) {
  SelectionWalk walk(replay, flow);
  walk.mark(place, zeros);
  walk.run();
  return walk.selection();
}

}  // namespace nanhunt
