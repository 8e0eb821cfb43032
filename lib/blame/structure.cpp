#include "blame/structure.h"

#include <algorithm>
#include <set>

#include "blame/recorded_trail.h"

namespace nanhunt {
namespace {

bool only_passes_on(const Node& node) {
  return node.primitive == Primitive::View || node.primitive == Primitive::Convert;
}

// The nodes that compute on floats, rather than moving them.
std::vector<const Node*> arithmetic_of(const Body& body) {
  std::vector<const Node*> found;
  for (const Node& node : body.nodes()) {
    const bool reads_floats =
        std::ranges::any_of(node.args, [&](int arg) { return is_inexact(body.type(arg).dtype); });
    if (reads_floats && info(node.primitive).family != Family::Move &&
        node.primitive != Primitive::Select && node.primitive != Primitive::Convert) {
      found.push_back(&node);
    }
  }
  return found;
}

}  // namespace

bool has_node(const Body* body, const std::function<bool(const Node&)>& test) {
  return body != nullptr && std::ranges::any_of(body->nodes(), test);
}

bool has_node(const Body* body, Primitive primitive) {
  return has_node(body, [&](const Node& node) { return node.primitive == primitive; });
}

bool picks_one(const Node& node) {
  const bool combines = info(node.primitive).maths.overflow == Overflow::BySumOrProduct;
  return node.primitive == Primitive::Max || node.primitive == Primitive::Min ||
         (combines && (node.combine == Combine::Max || node.combine == Combine::Min));
}

bool can_saturate(const Node& node) {
  return node.primitive == Primitive::Exp || info(node.primitive).maths.bounds.is_open;
}

bool sums_products(const Node& node) {
  return info(node.primitive).family == Family::Product;
}

GradientFlow::GradientFlow(const Trace& trace) : trace_(trace), flows_(trace.op_count()) {
  for (int op = 0; op < trace.op_count(); ++op) {
    trace.for_each_read(op, [&](int value) { flows_[op] = flows_[op] || is_incoming(op, value); });
  }
}

bool GradientFlow::is_incoming(int op, int value) const {
  const int source = trace_.producer(value);
  const int forward = trace_.ops[op].forward;
  // In a second derivative, what the first one computed counts as a forward value.
  if (source <= forward || trace_.site(op).phase != Phase::Backward ||
      trace_.site(source).phase != Phase::Backward) {
    return false;
  }
  return flows_[source] || trace_.ops[source].forward != forward;
}

std::vector<bool> GradientFlow::slots(int op, const Body& body) const {
  std::vector<bool> flows(body.slot_count());
  for (int slot = 0; slot < trace_.ops[op].operand_count; ++slot) {
    flows[slot] =
        is_inexact(body.type(slot).dtype) && is_incoming(op, trace_.operands(op)[slot].value);
  }
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    flows[slot] = is_inexact(body.type(slot).dtype) &&
                  std::ranges::any_of(body.node(slot).args, [&](int arg) { return flows[arg]; });
  }
  return flows;
}

int written_op(const Trace& trace, int op) {
  while (op != kNone && trace.site(op).gradient == Gradient::Rule &&
         trace.ops[op].forward != kNone) {
    op = trace.ops[op].forward;
  }
  return op;
}

std::vector<int> differentiated_ops(const Trace& trace, int op) {
  if (op == kNone || trace.site(op).gradient != Gradient::Custom ||
      trace.ops[op].forward == kNone) {
    return {};
  }
  const int first = trace.ops[op].forward;
  std::vector<bool> has_gradient(trace.op_count());
  for (const Op& other : trace.ops) {
    if (other.forward != kNone) {
      has_gradient[other.forward] = true;
    }
  }
  // The function's inner ops have no gradient ops of their own.
  std::vector<int> ops = {first};
  for (int next = first + 1;
       next < op && !has_gradient[next] && trace.site(next).phase == Phase::Forward; ++next) {
    const bool follows = std::ranges::any_of(trace.operands(next), [&](const View& operand) {
      return std::ranges::binary_search(ops, trace.producer(operand.value));
    });
    if (follows && !trace.results(next).empty()) {
      ops.push_back(next);
    }
  }
  return trace.results(first).empty() ? std::vector<int>{} : ops;
}

bool broadcasts_to(const Shape& from, const Shape& to) {
  return from.size() <= to.size() &&
         std::equal(from.rbegin(), from.rend(), to.rbegin(),
                    [](int64_t own, int64_t wanted) { return own == 1 || own == wanted; });
}

bool is_selection(const Trace& trace, int op) {
  return trace.body(op) != nullptr && arithmetic_of(*trace.body(op)).empty();
}

bool is_plain_product(const Trace& trace, int op) {
  if (trace.body(op) == nullptr) {
    return false;
  }
  const std::vector<const Node*> arithmetic = arithmetic_of(*trace.body(op));
  return arithmetic.size() == 1 && arithmetic.front()->primitive == Primitive::Mul;
}

bool only_converts(const Body* body) {
  return has_node(body, Primitive::Convert) && !has_node(body, [](const Node& node) {
           return node.primitive != Primitive::Convert && node.primitive != Primitive::View;
         });
}

bool is_deep_in_library(const Trace& trace, int op) {
  // A small function of a library, such as a norm or a loss, runs ops from only a few lines.
  constexpr size_t kMostLines = 6;
  const Frame* call = trace.location(op);
  if (call == nullptr || trace.frames[trace.stacks[trace.site(op).stack].front()].user) {
    return false;
  }
  if (!call->user || trace.site(op).phase == Phase::Optimizer) {
    const std::vector<Frame> stack = trace.stack(op);
    return !call->user || std::ranges::find_if(stack, &Frame::user) - stack.begin() > 2;
  }
  std::set<std::vector<int>> library_stacks;
  for (const Site& site : trace.sites) {
    if (site.stack == kNone) {
      continue;
    }
    const std::vector<int>& stack = trace.stacks[site.stack];
    const auto user = std::ranges::find_if(stack, [&](int at) { return trace.frames[at].user; });
    // Count nested library calls, and not the thin wrappers around single ops.
    if (user != stack.end() && &trace.frames[*user] == call && user - stack.begin() > 1) {
      library_stacks.emplace(stack.begin(), user);
    }
  }
  return library_stacks.size() > kMostLines;
}

int operand_behind(const Body& body, int slot) {
  while (!body.is_input(slot) && only_passes_on(body.node(slot))) {
    slot = body.node(slot).args[0];
  }
  return body.is_input(slot) ? slot : kNone;
}

Source source_of(const Replay& replay, Place place) {
  const Trace& trace = replay.trace();
  int value = kNone;
  place.block = kNone;
  while (true) {
    const Body& body = *replay.body(place.op);
    if (!body.is_input(place.slot)) {
      const Node& node = body.node(place.slot);
      if (!only_passes_on(node)) {
        return {place, &node, value};
      }
      place.slot = node.args[0];
      continue;
    }
    if (place.slot >= trace.ops[place.op].operand_count) {
      return {};
    }
    value = trace.operands(place.op)[place.slot].value;
    const int producer = trace.producer(value);
    if (producer == kNone || trace.body(producer) == nullptr ||
        trace.result_of(value).base != kNone) {
      return {{producer, kNone}, nullptr, value};
    }
    const int result = trace.result_index(value);
    place = {producer, replay.body(producer)->outputs()[result]};
  }
}

Source source_of_arg(const Replay& replay, const Place& place, size_t arg) {
  return source_of(replay, {place.op, replay.body(place.op)->node(place.slot).args[arg]});
}

bool is_constant(const Replay& replay, const Place& place) {
  const Node* node = source_of(replay, place).node;
  return node != nullptr && node->primitive == Primitive::Constant;
}

bool may_be_mask(Replay& replay, int value) {
  const Trace& trace = replay.trace();
  if (!is_inexact(trace.values[value].dtype)) {
    return true;
  }
  const std::optional<Counts> counts =
      trace.is_leaf(value) ? counts_of_leaf(replay, value) : replay.known_counts(value);
  if (counts && (counts->bad() > 0 || (counts->max_abs > 0 && counts->max_abs != 1))) {
    return false;
  }
  return !trace.extent(value).is_whole() || holds_only_zero_and_one(replay.buffer(value));
}

bool is_mask(BodyValues& values, int slot) {
  using enum Primitive;
  if (!values.throughout(slot, holds_only_zero_and_one)) {
    return false;
  }
  const Trace& trace = values.replay().trace();
  const Source source = source_of(values.replay(), {values.op(), slot});
  if (source.node == nullptr && source.value == kNone) {
    return true;  // A what-if supplied it.
  }
  const DType dtype = source.node == nullptr
                          ? trace.values[source.value].dtype
                          : values.replay().body(source.place.op)->type(source.place.slot).dtype;
  // An excerpt of weights may hold only zeros and ones.
  if (dtype != DType::Bool && trace.is_partial()) {
    const int value = trace.operands(values.op())[operand_behind(values.body(), slot)].value;
    if (!trace.extent(value).is_whole()) {
      return may_be_mask(values.replay(), value) ? throw Omitted() : false;
    }
  }
  if (source.node == nullptr || !is_inexact(dtype)) {
    return true;
  }
  if (can_saturate(*source.node)) {
    return false;
  }
  switch (source.node->primitive) {
    case Div:  // A softmax.
      return !has_node(values.replay().body(source.place.op), Exp);
    case Max:  // A ReLU.
      return !values.throughout(slot, [](const Tensor& part) {
        return count_marked(zero_elements(part)) == part.size();
      });
    default:
      return true;
  }
}

std::vector<bool> computed_from(const Trace& trace, const std::function<bool(const Input*)>& test) {
  std::vector<bool> derived(trace.values.size());
  std::fill_n(derived.begin(), trace.leaves.size(), test(nullptr));
  for (const Input& input : trace.inputs) {
    derived[input.view.value] = false;
  }
  for (const Input& input : trace.inputs) {
    derived[input.view.value] = derived[input.view.value] || test(&input);
  }
  for (int op = 0; op < trace.op_count(); ++op) {
    bool any_read = false;
    trace.for_each_read(op, [&](int value) { any_read = any_read || derived[value]; });
    for (const Result& result : trace.results(op)) {
      derived[result.view.value] = any_read;
    }
  }
  return derived;
}

std::vector<bool> computed_from(const Trace& trace, InputRole role) {
  return computed_from(trace,
                       [&](const Input* input) { return input != nullptr && input->role == role; });
}

}  // namespace nanhunt
