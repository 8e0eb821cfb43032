// Applies optimisations. A value that goes unrounded is held in the next wider type, from which
// every other reader gets the usual bits back. A product of two float32 is exact in float64, so a
// fused multiply-add is a dropped rounding too.
#include "replay/optimised_body.h"

#include <map>
#include <set>

#include "replay/edits.h"

namespace nanhunt {
namespace {

struct BodyChanges {
  std::set<int> unrounded;                       // Slots that some node reads unrounded.
  std::set<std::pair<int, int>> reads;           // Those nodes, each with the argument.
  std::map<int, const Optimisation*> rewritten;  // The other changes, by slot.
};

DType next_wider(DType dtype) {
  return dtype == DType::Float32 ? DType::Float64 : DType::Float32;
}

class BodyOptimiser {
 public:
  BodyOptimiser(const Trace& trace, int op, const BodyChanges& changes)
      : trace_(trace),
        op_(op),
        old_(*trace.body(op)),
        changes_(changes),
        usual_(old_.slot_count()),
        wide_(old_.slot_count()) {}

  OpEdit edit() {
    body_ = Body(inputs());
    body_.flush_denormals = old_.flush_denormals;
    for (int slot = 0; slot < old_.slot_count(); ++slot) {
      wide_[slot] = old_.is_input(slot) ? slot : add_node(slot);
      usual_[slot] = nodes_.convert(wide_[slot], old_.type(slot).dtype);
    }
    for (const int slot : old_.outputs()) {
      body_.add_output(changes_.unrounded.contains(slot) ? wide_[slot] : usual_[slot]);
    }
    return {std::make_shared<Body>(std::move(body_)), std::move(extras_)};
  }

 private:
  // To be regrouped with a node of another op, a node needs that op's operands.
  std::vector<TensorType> inputs() {
    std::vector<TensorType> types;
    for (int slot = 0; slot < old_.input_count(); ++slot) {
      TensorType& type = types.emplace_back(old_.type(slot));
      type.dtype = changes_.unrounded.contains(slot) ? next_wider(type.dtype) : type.dtype;
    }
    for (const auto& [slot, change] : changes_.rewritten) {
      if (change->source.op != op_) {
        first_extra_[slot] = static_cast<int>(types.size());
        for (const View& view : trace_.operands(change->source.op)) {
          extras_.push_back({{}, view});
          types.push_back(trace_.type(view));
        }
      }
    }
    return types;
  }

  int add_node(int slot) {
    Node node = old_.node(slot);
    const bool is_unrounded = changes_.unrounded.contains(slot);
    const auto read = changes_.reads.lower_bound({slot, 0});
    const bool is_wide = is_unrounded || (read != changes_.reads.end() && read->first == slot);
    const bool converts = node.primitive == Primitive::Convert;
    for (int arg = 0; arg < std::ssize(node.args); ++arg) {
      const int old = node.args[arg];
      const DType dtype = old_.type(old).dtype;
      if (changes_.reads.contains({slot, arg}) ||
          (is_unrounded && node.primitive == Primitive::View)) {
        node.args[arg] = wide_[old];
      } else if (is_wide && is_float(dtype) && !converts) {
        node.args[arg] = nodes_.convert(usual_[old], next_wider(dtype));
      } else {
        node.args[arg] = usual_[old];
      }
    }
    if (is_unrounded && converts) {
      node.dtype = next_wider(node.dtype);
    }
    const auto change = changes_.rewritten.find(slot);
    return change == changes_.rewritten.end() ? body_.add(std::move(node))
                                              : rewrite(std::move(node), *change->second);
  }

  int rewrite(Node node, const Optimisation& change) {
    using enum Primitive;
    if (change.kind == OptimisationKind::KeepRounding) {
      const DType narrow = trace_.type(trace_.results(op_).front().view).dtype;
      return nodes_.convert(body_.add(std::move(node)), narrow);
    }
    const int other = node.args[1 - change.arg];
    if (change.kind == OptimisationKind::Reciprocal) {
      const int divisor = node.args[1];
      return nodes_.apply(Mul, {other, nodes_.apply(Div, {nodes_.constant(divisor, 1), divisor})});
    }
    const std::array<int, 2> inner = inner_arguments(change);
    const int moved = inner[change.moved];
    const int kept = inner[1 - change.moved];
    if (node.primitive == Add || node.primitive == Sub) {
      const auto negated_if = [&](bool test, int slot) {
        return test ? nodes_.apply(Neg, {slot}) : slot;
      };
      const bool subtracts = node.primitive == Sub;
      const Primitive first = trace_.body(change.source.op)->node(change.source.slot).primitive;
      const auto term = [&](int arg) {
        return negated_if((subtracts && change.arg == 1) != (first == Sub && arg == 1), inner[arg]);
      };
      const int constants =
          nodes_.apply(Add, {term(change.moved), negated_if(subtracts && change.arg == 0, other)});
      return nodes_.apply(Add, {term(1 - change.moved), constants});
    }
    const int product = nodes_.apply(Mul, {moved, other});
    return change.arg == 1 && node.primitive == Div ? nodes_.apply(Div, {product, kept})
                                                    : nodes_.apply(node.primitive, {kept, product});
  }

  std::array<int, 2> inner_arguments(const Optimisation& change) {
    const Body& inner = *trace_.body(change.source.op);
    const std::vector<int>& args = inner.node(change.source.slot).args;
    if (change.source.op == op_) {
      return {usual_[args[0]], usual_[args[1]]};
    }
    std::vector<int> copies(change.source.slot);
    for (int slot = 0; slot < change.source.slot; ++slot) {
      if (inner.is_input(slot)) {
        copies[slot] = first_extra_.at(change.reader.slot) + slot;
        continue;
      }
      Node node = inner.node(slot);
      for (int& arg : node.args) {
        arg = copies[arg];
      }
      copies[slot] = body_.add(std::move(node));
    }
    return {copies[args[0]], copies[args[1]]};
  }

  const Trace& trace_;
  int op_;
  const Body& old_;
  const BodyChanges& changes_;
  Body body_;
  NodeBuilder nodes_{body_};
  std::vector<ExtraOperand> extras_;
  std::map<int, int> first_extra_;  // By regrouped slot.
  // By old slot: the new one in its usual type, and as it was computed.
  std::vector<int> usual_;
  std::vector<int> wide_;
};

}  // namespace

std::optional<OpSlot> moved_from(const Trace& trace, OpSlot at) {
  const Body& body = *trace.body(at.op);
  if (!body.is_input(at.slot)) {
    const Node& node = body.node(at.slot);
    return node.primitive == Primitive::View ? std::optional(OpSlot{at.op, node.args[0]})
                                             : std::nullopt;
  }
  const int value = trace.operands(at.op)[at.slot].value;
  const int op = trace.producer(value);
  if (op == kNone || trace.body(op) == nullptr || trace.result_of(value).base != kNone ||
      trace.site(op).region != trace.site(at.op).region) {
    return std::nullopt;
  }
  return OpSlot{op, trace.body(op)->outputs()[trace.result_index(value)]};
}

WhatIf optimised(const Trace& trace, const std::vector<Optimisation>& optimisations) {
  using enum OptimisationKind;
  WhatIf what_if;
  std::map<int, BodyChanges> changes;
  for (const Optimisation& each : optimisations) {
    const auto [op, slot] = each.reader;
    if (each.kind == RecomputeFused) {
      Editor(trace, what_if).replace_operand(op, slot, each.data);
    } else if (each.kind == Regroup || each.kind == Reciprocal || each.kind == KeepRounding) {
      changes[op].rewritten.emplace(slot, &each);
    } else {
      changes[op].reads.emplace(slot, each.arg);
      std::optional<OpSlot> at = OpSlot{op, trace.body(op)->node(slot).args[each.arg]};
      for (; at; at = moved_from(trace, *at)) {
        changes[at->op].unrounded.insert(at->slot);
      }
    }
  }
  for (const auto& [op, own] : changes) {
    what_if.ops[op] = BodyOptimiser(trace, op, own).edit();
  }
  return what_if;
}

}  // namespace nanhunt
