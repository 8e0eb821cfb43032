#include "replay/edits.h"

#include <algorithm>

#include "replay/precision.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

int finite_elements(NodeBuilder& nodes, int slot, const Scrub& how) {
  using enum Primitive;
  if (is_complex(nodes.type(slot).dtype)) {
    return nodes.apply(IsFinite, {nodes.apply(Abs, {slot})});
  }
  int good = std::isinf(how.limit) ? nodes.apply(IsFinite, {slot})
                                   : nodes.with_constant(Le, nodes.apply(Abs, {slot}), how.limit);
  if ((how.classes & kNegInf) == 0) {
    good = nodes.apply(Or, {good, nodes.with_constant(Eq, slot, -INFINITY)});
  }
  if ((how.classes & kPosInf) == 0) {
    good = nodes.apply(Or, {good, nodes.with_constant(Eq, slot, INFINITY)});
  }
  return good;
}

int64_t float_operand_count(const Trace& trace, int op) {
  return std::ranges::count_if(
      trace.operands(op), [&](const View& view) { return is_inexact(trace.type(view).dtype); });
}

std::vector<int> joined(std::vector<int> first, const std::vector<int>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

std::vector<int> runs_of_call(const Trace& trace, int op) {
  std::vector<int> runs;
  for (int other = 0; other < trace.op_count(); ++other) {
    if (trace.same_call(op, other) &&
        trace.ops[other].operand_count == trace.ops[op].operand_count) {
      runs.push_back(other);
    }
  }
  return runs;
}

std::vector<int> gradient_ops_of(const Trace& trace, const std::vector<int>& ops) {
  std::vector<bool> related(trace.op_count());
  for (const int op : ops) {
    related[op] = true;
  }
  std::vector<int> linked;
  for (int op = 0; op < trace.op_count(); ++op) {
    const int forward = trace.ops[op].forward;
    if (forward != kNone && related[forward] && !related[op]) {
      related[op] = true;
      linked.push_back(op);
    }
  }
  return linked;
}

const Body* Editor::body(int op) const {
  const auto edit = what_if_.ops.find(op);
  return edit == what_if_.ops.end() ? trace_.body(op) : edit->second.body.get();
}

bool Editor::rewrite(int op, const Rewriter& rewriter) {
  const Body* old = body(op);
  if (old == nullptr) {
    return false;
  }
  std::vector<TensorType> inputs;
  inputs.reserve(old->input_count() + rewriter.extras.size());
  for (int slot = 0; slot < old->input_count(); ++slot) {
    inputs.push_back(old->type(slot));
  }
  for (const ExtraOperand& extra : rewriter.extras) {
    inputs.push_back(extra.data ? extra.data.type() : trace_.type(extra.view));
  }
  auto fresh = std::make_shared<Body>(inputs);
  fresh->flush_denormals = old->flush_denormals;
  NodeBuilder nodes(*fresh);
  std::vector<int> moved(old->slot_count());
  try {
    for (int slot = 0; slot < old->slot_count(); ++slot) {
      int copy = slot;
      if (!old->is_input(slot)) {
        Node node = old->node(slot);
        for (int& arg : node.args) {
          arg = moved[arg];
        }
        if (rewriter.before) {
          rewriter.before(nodes, node);
        }
        copy = fresh->add(std::move(node));
      }
      moved[slot] = rewriter.after ? rewriter.after(nodes, copy, slot) : copy;
    }
    for (const int slot : old->outputs()) {
      fresh->add_output(rewriter.output ? rewriter.output(nodes, moved[slot]) : moved[slot]);
      if (fresh->type(fresh->outputs().back()).shape != old->type(slot).shape) {
        return false;
      }
    }
  } catch (const Error&) {
    return false;  // The change does not apply to these types.
  }
  OpEdit& edit = what_if_.ops[op];
  edit.body = std::move(fresh);
  edit.extras.insert(edit.extras.end(), rewriter.extras.begin(), rewriter.extras.end());
  return true;
}

bool Editor::stop_gradient(int gradient_op, const View& operand, const SlotChange& change) {
  const int forward = trace_.ops[gradient_op].forward;
  const int extra = body(gradient_op) == nullptr ? 0 : body(gradient_op)->input_count();
  const auto is_incoming_gradient = [&](int slot) {
    if (slot >= trace_.ops[gradient_op].operand_count) {
      return false;
    }
    const int source = trace_.producer(trace_.operands(gradient_op)[slot].value);
    return source > forward && trace_.site(source).phase == Phase::Backward &&
           trace_.ops[source].forward != forward;
  };
  const auto after = [&](NodeBuilder& nodes, int slot, int old_slot) {
    if (!is_incoming_gradient(old_slot)) {
      return slot;
    }
    const int unmoved = nodes.apply(Primitive::Eq, {extra, change(nodes, extra)});
    return nodes.apply(Primitive::Select, {unmoved, slot, nodes.constant(slot, 0)});
  };
  return rewrite(gradient_op, {.extras = {{{}, operand}}, .after = after});
}

bool Editor::change_operand(const std::vector<int>& ops, int operand, const SlotChange& change,
                            bool flattens) {
  std::unordered_set<int> values;
  for (const int op : ops) {
    const auto operands = trace_.operands(op);
    const int value = operands[operand].value;
    const auto after = [&](NodeBuilder& nodes, int slot, int old_slot) {
      return old_slot == operand ? change(nodes, slot) : slot;
    };
    // A gradient op that reads the value could mean either operand.
    if (std::ranges::count(operands, value, &View::value) > 1 || !rewrite(op, {.after = after})) {
      return false;
    }
    values.insert(value);
  }
  for (const int op : gradient_ops_of(trace_, ops)) {
    const auto operands = trace_.operands(op);
    if (operands.empty()) {
      continue;
    }
    const auto after = [&](NodeBuilder& nodes, int slot, int old_slot) {
      const bool chosen =
          old_slot < std::ssize(operands) && values.contains(operands[old_slot].value);
      return chosen ? change(nodes, slot) : slot;
    };
    const int forward = trace_.ops[op].forward;
    // Stopping the gradient would stop that of other operands too, and might hide a NaN there.
    const bool can_flatten = std::ranges::binary_search(ops, forward) &&
                             float_operand_count(trace_, forward) == 1 &&
                             trace_.site(op).gradient != Gradient::Accumulate;
    if (!rewrite(op, {.after = after}) ||
        (flattens && can_flatten &&
         !stop_gradient(op, trace_.operands(forward)[operand], change))) {
      return false;
    }
  }
  return true;
}

bool Editor::change_reads(int op, int value, const Tensor& companion,
                          const std::function<int(NodeBuilder&, int, int)>& change) {
  for (int i = 0; i < trace_.ops[op].operand_count; ++i) {
    const View& operand = trace_.operands(op)[i];
    if (operand.value != value || trace_.site(op).kind == OpKind::Fetch) {
      continue;
    }
    const int extra = body(op) == nullptr ? 0 : body(op)->input_count();
    const auto after = [&](NodeBuilder& nodes, int slot, int old_slot) {
      return old_slot == i ? change(nodes, slot, extra) : slot;
    };
    const Tensor data = companion.with_layout(trace_.layout(operand));
    if (!rewrite(op, {.extras = {{data, {}}}, .after = after})) {
      return false;
    }
  }
  return true;
}

bool Editor::guard(const std::vector<int>& ops, int value, const Mask& discarded, double safe) {
  const Tensor mask = Tensor::zeros(DType::Bool, {std::ssize(discarded)});
  std::ranges::transform(discarded, mask.data<bool>(), [](uint8_t mark) { return mark != 0; });
  const auto change = [&](NodeBuilder& nodes, int slot, int condition) {
    return nodes.apply(Primitive::Select, {condition, nodes.constant(slot, safe), slot});
  };
  return std::ranges::all_of(joined(ops, gradient_ops_of(trace_, ops)),
                             [&](int op) { return change_reads(op, value, mask, change); });
}

bool Editor::add_to_value(int value, int first_op, const Tensor& amounts) {
  const auto change = [](NodeBuilder& nodes, int slot, int amount) {
    return nodes.apply(Primitive::Add, {slot, nodes.convert(amount, nodes.type(slot).dtype)});
  };
  for (int op = first_op; op < trace_.op_count(); ++op) {
    if (trace_.site(op).phase <= Phase::Forward && !change_reads(op, value, amounts, change)) {
      return false;
    }
  }
  return true;
}

bool Editor::replace_operand(int op, int operand, const Tensor& data) {
  const int extra = body(op) == nullptr ? 0 : body(op)->input_count();
  const auto after = [&](NodeBuilder&, int slot, int old_slot) {
    return old_slot == operand ? extra : slot;
  };
  return rewrite(op, {.extras = {{data, {}}}, .after = after});
}

bool Editor::change_inside(const std::vector<int>& ops, const NodeTest& chosen, size_t arg,
                           const SlotChange& change) {
  const auto before = [&](NodeBuilder& nodes, Node& node) {
    if (chosen(node)) {
      node.args[arg] = change(nodes, node.args[arg]);
    }
  };
  return std::ranges::all_of(ops, [&](int op) { return rewrite(op, {.before = before}); });
}

bool Editor::change_nodes(const std::vector<int>& ops, const NodeTest& chosen,
                          const SlotChange& change) {
  return std::ranges::all_of(ops, [&](int op) {
    const Body* old = body(op);
    const auto after = [&](NodeBuilder& nodes, int slot, int old_slot) {
      return !old->is_input(old_slot) && chosen(old->node(old_slot)) ? change(nodes, slot) : slot;
    };
    return rewrite(op, {.after = after});
  });
}

bool Editor::recompute(int op, const std::vector<View>& views,
                       const std::function<int(NodeBuilder&, int, int)>& result) {
  if (body(op) == nullptr || body(op)->outputs().size() != 1) {
    return false;
  }
  Rewriter rewriter{.output = [&, first = body(op)->input_count()](NodeBuilder& nodes, int old) {
    return result(nodes, old, first);
  }};
  for (const View& view : views) {
    rewriter.extras.push_back({{}, view});
  }
  return rewrite(op, rewriter);
}

bool Editor::widen(const std::vector<int>& ops, DType dtype) {
  std::unordered_map<uint64_t, std::shared_ptr<const Body>> done;
  for (const int op : ops) {
    const Body* old = body(op);
    if (old == nullptr) {
      continue;
    }
    std::shared_ptr<const Body>& wide = done[old->id()];
    if (!wide) {
      wide = std::make_shared<Body>(widened(*old, dtype));
    }
    for (int slot = 0; slot < old->slot_count(); ++slot) {
      if (wide->type(slot).dtype != old->type(slot).dtype) {
        what_if_.ops[op].body = wide;
        break;
      }
    }
  }
  return true;
}

bool Editor::touch(int op) {
  if (body(op) != nullptr) {
    return rewrite(op, {});
  }
  // An opaque op gets a body that passes its stored results on.
  std::vector<TensorType> inputs;
  OpEdit edit;
  for (const View& operand : trace_.operands(op)) {
    inputs.push_back(trace_.type(operand));
  }
  for (const Result& result : trace_.results(op)) {
    if (trace_.excerpt_of(result.view.value) != nullptr) {
      throw Omitted();
    }
    const Tensor& stored = trace_.stored_as(result.view.value)->tensor;
    edit.extras.push_back({stored.with_layout(trace_.layout(result.view)), {}});
    inputs.push_back(trace_.type(result.view));
  }
  auto passing = std::make_shared<Body>(inputs);
  for (int slot = trace_.ops[op].operand_count; slot < passing->input_count(); ++slot) {
    passing->add_output(slot);
  }
  edit.body = std::move(passing);
  what_if_.ops[op] = std::move(edit);
  return true;
}

bool Editor::scrub(int op, const Scrub& how) {
  const auto output = [&](NodeBuilder& nodes, int slot) {
    if (!is_inexact(nodes.type(slot).dtype)) {
      return slot;
    }
    int untouched = finite_elements(nodes, slot, how);
    for (int input = 0; how.only_if_born_here && input < trace_.ops[op].operand_count; ++input) {
      if (is_inexact(nodes.type(input).dtype)) {
        const int has_no_nan = nodes.all(nodes.apply(Primitive::Eq, {input, input}));
        untouched =
            nodes.apply(Primitive::Or, {untouched, nodes.apply(Primitive::Not, {has_no_nan})});
      }
    }
    return nodes.apply(Primitive::Select, {untouched, slot, nodes.constant(slot, how.harmless)});
  };
  return touch(op) && rewrite(op, {.output = output});
}

bool Editor::tolerate(int op) {
  const auto before = [](NodeBuilder& nodes, Node& node) {
    if (node.primitive == Primitive::Gather || node.primitive == Primitive::Scatter) {
      node.out_of_range = OutOfRange::Clamp;
    } else if (node.primitive == Primitive::Check) {
      node.args[0] = nodes.with_constant(Primitive::Or, node.args[0], 1);
    }
  };
  return rewrite(op, {.before = before});
}

const Tensor& Editor::leaf(Replay& base, int value) {
  const auto edited = what_if_.leaves.find(value);
  const Tensor old = edited == what_if_.leaves.end() ? base.buffer(value) : edited->second;
  Tensor copy = Tensor::zeros(old.dtype, old.shape());
  base.backend().copy(old, copy);
  return what_if_.leaves[value] = std::move(copy);
}

void Editor::copy_rows(Replay& base, int value, const Layout& view, int64_t axis, const Shape& from,
                       const Shape& to) {
  const Tensor& edited = leaf(base, value);
  const auto row_of = [&](const Tensor& buffer, int64_t index) {
    Layout row = view;
    row.shape[axis] = 1;
    row.offset += index * row.strides[axis];
    return buffer.with_layout(std::move(row));
  };
  for (size_t i = 0; i < to.size(); ++i) {
    base.backend().copy(row_of(base.buffer(value), from[i]), row_of(edited, to[i]));
  }
}

}  // namespace nanhunt
