#include "causes/repairs/formulas.h"

#include <algorithm>

#include "causes/repairs/offer.h"

namespace nanhunt {
namespace {

// The node that gives a slot its values, behind any conversions; null for an input.
const Node* node_behind(const Body& body, int& slot) {
  while (!body.is_input(slot) && body.node(slot).primitive == Primitive::Convert) {
    slot = body.node(slot).args[0];
  }
  return body.is_input(slot) ? nullptr : &body.node(slot);
}

const Node* result_node(const Trace& trace, int op) {
  if (op == kNone || trace.body(op) == nullptr || trace.results(op).empty() ||
      trace.results(op).front().base != kNone) {
    return nullptr;
  }
  int slot = trace.body(op)->outputs().front();
  return node_behind(*trace.body(op), slot);
}

bool is_operand(const Body& body, int slot) {
  return node_behind(body, slot) == nullptr;
}

bool is_one(const Body& body, int slot) {
  const Node* node = node_behind(body, slot);
  return node != nullptr && node->primitive == Primitive::Constant && node->value == 1.0;
}

// Whether the op is f(x), and nothing else.
bool applies(const Trace& trace, int op, Primitive primitive) {
  const Node* node = result_node(trace, op);
  return node != nullptr && node->primitive == primitive && trace.ops[op].operand_count == 1 &&
         is_operand(*trace.body(op), node->args[0]);
}

// Whether the op is 1 + x, 1 - x or 1 / x.
bool combines_one(const Trace& trace, int op, Primitive primitive) {
  const Node* node = result_node(trace, op);
  if (node == nullptr || node->primitive != primitive || trace.ops[op].operand_count != 1) {
    return false;
  }
  const auto has_one_at = [&](size_t side) {
    return is_one(*trace.body(op), node->args[side]) &&
           is_operand(*trace.body(op), node->args[1 - side]);
  };
  return has_one_at(0) || (primitive == Primitive::Add && has_one_at(1));
}

// The op whose first result is this operand, whole and in the same layout; else kNone.
int whole_producer(const Trace& trace, int op, int operand = 0) {
  const View& view = trace.operands(op)[operand];
  const int producer = trace.producer(view.value);
  if (producer == kNone) {
    return kNone;
  }
  const View& result = trace.results(producer).front().view;
  const Layout read = trace.layout(view);
  const Layout made = trace.layout(result);
  const bool is_whole = result.value == view.value && read.shape == made.shape &&
                        read.coalesced() == made.coalesced();
  return is_whole ? producer : kNone;
}

std::optional<Shape> softmax_axes(const Trace& trace, int op) {
  const Node* quotient = result_node(trace, op);
  if (quotient == nullptr || quotient->primitive != Primitive::Div ||
      trace.ops[op].operand_count != 1) {
    return std::nullopt;
  }
  const Body& body = *trace.body(op);
  int terms = quotient->args[0];
  int total = quotient->args[1];
  const Node* exp = node_behind(body, terms);
  const Node* sum = node_behind(body, total);
  if (exp == nullptr || exp->primitive != Primitive::Exp || sum == nullptr ||
      sum->primitive != Primitive::Reduce || sum->combine != Combine::Sum) {
    return std::nullopt;
  }
  int exponent = exp->args[0];
  const Node* shifted = node_behind(body, exponent);
  const bool is_softmax = shifted != nullptr && shifted->primitive == Primitive::Sub &&
                          is_operand(body, shifted->args[0]);
  return is_softmax ? std::optional(sum->axes) : std::nullopt;
}

bool is_only_read_by(const Trace& trace, int op, int reader) {
  return forward_readers(trace, op) == std::vector{reader};
}

// Completes a formula that begins with an exp. Nothing else may read that exp, since it would still
// overflow.
std::optional<Formula> with_exp(const Trace& trace, Formula formula) {
  formula.first = whole_producer(trace, formula.middle == kNone ? formula.last : formula.middle);
  const int second = formula.middle == kNone ? formula.last : formula.middle;
  const bool fits = applies(trace, formula.first, Primitive::Exp) &&
                    is_only_read_by(trace, formula.first, second) &&
                    (second == formula.last || is_only_read_by(trace, second, formula.last));
  return fits ? std::optional(formula) : std::nullopt;
}

}  // namespace

std::optional<Shape> summed_axes(const Trace& trace, int op) {
  if (result_node(trace, op) == nullptr || trace.ops[op].operand_count != 1) {
    return std::nullopt;
  }
  const Body& body = *trace.body(op);
  int slot = body.outputs().front();
  const Node* node = node_behind(body, slot);
  while (node != nullptr && node->primitive == Primitive::View) {
    slot = node->args[0];
    node = node_behind(body, slot);
  }
  const bool is_sum = node != nullptr && node->primitive == Primitive::Reduce &&
                      node->combine == Combine::Sum && is_operand(body, node->args[0]);
  return is_sum ? std::optional(node->axes) : std::nullopt;
}

std::optional<Formula> formula_ending_at(const Trace& trace, int last) {
  using enum Formula::Kind;
  if (applies(trace, last, Primitive::Log1p)) {
    return with_exp(trace, {.kind = Softplus, .last = last});
  }
  const bool is_log = applies(trace, last, Primitive::Log);
  if (!is_log && !combines_one(trace, last, Primitive::Div)) {
    return std::nullopt;
  }
  const int before = whole_producer(trace, last);
  if (combines_one(trace, before, Primitive::Add)) {
    return with_exp(trace, {.kind = is_log ? Softplus : Sigmoid, .middle = before, .last = last});
  }
  if (!is_log) {
    return std::nullopt;
  }
  if (const std::optional<Shape> axes = summed_axes(trace, before)) {
    return with_exp(trace, {LogSumExp, kNone, before, last, *axes});
  }
  if (const std::optional<Shape> axes = softmax_axes(trace, before)) {
    return Formula{LogSoftmax, before, kNone, last, *axes};
  }
  if (applies(trace, before, Primitive::Logistic)) {
    return Formula{LogSigmoid, before, kNone, last};
  }
  if (combines_one(trace, before, Primitive::Sub) &&
      applies(trace, whole_producer(trace, before), Primitive::Logistic)) {
    return Formula{LogOfComplement, whole_producer(trace, before), before, last};
  }
  return std::nullopt;
}

int normalising_sum(const Trace& trace, int exp) {
  const std::vector<int> readers =
      applies(trace, exp, Primitive::Exp) ? forward_readers(trace, exp) : std::vector<int>{};
  if (readers.size() != 2) {
    return kNone;
  }
  const int sum = readers[0];
  const int division = readers[1];
  const std::optional<Shape> axes = summed_axes(trace, sum);
  const Node* quotient = result_node(trace, division);
  if (!axes || whole_producer(trace, sum) != exp || !is_only_read_by(trace, sum, division) ||
      quotient == nullptr || quotient->primitive != Primitive::Div) {
    return kNone;
  }
  const int terms = operand_behind(*trace.body(division), quotient->args[0]);
  const int total = operand_behind(*trace.body(division), quotient->args[1]);
  if (terms == kNone || total == kNone || whole_producer(trace, division, terms) != exp) {
    return kNone;
  }
  // Each term must be divided by its own sum.
  const Shape& shape = trace.type(trace.operands(division)[terms]).shape;
  Shape kept = shape;
  for (const int64_t axis : *axes) {
    kept[axis] = 1;
  }
  Layout divisor = trace.layout(trace.operands(division)[total]);
  if (trace.type(trace.results(division).front().view).shape != shape) {
    return kNone;
  }
  const bool lines_up = trace.producer(trace.operands(division)[total].value) == sum &&
                        divisor.broadcast_to(shape).coalesced() ==
                            Layout::row_major(kept).broadcast_to(shape).coalesced();
  return lines_up ? sum : kNone;
}

}  // namespace nanhunt
