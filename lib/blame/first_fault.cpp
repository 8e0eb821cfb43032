#include <algorithm>
#include <utility>

#include "blame/elements.h"
#include "blame/trail.h"
#include "finding/wording.h"
#include "graph/chunks.h"

namespace nanhunt {
namespace {

bool is_deliberate_leaf(const Trace& trace, const Event& event) {
  // Fresh memory may still hold an old mask.
  if (is_unwritten(trace, event.value)) {
    return false;
  }
  const Input* input = input_of(trace, event.value);
  if (input == nullptr || input->role == InputRole::Constant || input->role == InputRole::Buffer) {
    return true;
  }
  // A parameter may hold -Inf on purpose, as for a forbidden transition of a CRF. Any other
  // infinity in trained state is an overflow.
  return input->role == InputRole::Parameter && event.classes() == kNegInf;
}

bool reads_constants_alone(const Trace& trace, int op) {
  // Without a named batch, data cannot be told from constants.
  const bool has_batch = std::ranges::count(trace.inputs, InputRole::Batch, &Input::role) > 0;
  const std::vector<bool> varies = computed_from(trace, [&](const Input* input) {
    if (input == nullptr) {
      return !has_batch;
    }
    return input->role != InputRole::Constant && input->role != InputRole::Buffer;
  });
  return std::ranges::none_of(trace.operands(op),
                              [&](const View& operand) { return varies[operand.value]; });
}

const Node* node_of(const Replay& replay, const Event& event) {
  return event.place.slot == kNone ? nullptr : &replay.body(event.place.op)->node(event.place.slot);
}

bool is_product(const Replay& replay, const Event& event) {
  const Node* node = node_of(replay, event);
  return node != nullptr && sums_products(*node);
}

bool is_gradient_of_logsumexp(const Trace& trace, int op) {
  const int forward = written_op(trace, op);
  const Body* body = trace.body(forward);
  return forward != op && has_node(body, Primitive::Exp) &&
         (has_node(body, Primitive::Log) || has_node(body, Primitive::Log1p));
}

// An additive mask has only one finite value, and data has several.
bool looks_like_data(const Trace& trace, const Event& leaf) {
  const int tensor = trace.leaves[leaf.value].tensor;
  if (tensor == kNone) {
    return false;
  }
  std::optional<double> seen;
  return any_value(trace.tensors[tensor].tensor, [&](double value) {
    return std::isfinite(value) && std::exchange(seen, value).value_or(value) != value;
  });
}

// An exp or a logsumexp is where masks and log-probabilities are meant to go.
bool takes_exponent(const Trace& trace, int op) {
  return has_node(trace.body(written_op(trace, op)), [](const Node& node) {
    return node.primitive == Primitive::Exp || node.combine == Combine::LogSumExp;
  });
}

}  // namespace

void mark_log_probabilities(const Replay& replay, Trail& trail) {
  const Trace& trace = replay.trace();
  const auto to_nan = std::ranges::find(trail.events, Event::Kind::InfToNan, &Event::kind);
  if (to_nan == trail.events.end() || !is_gradient_of_logsumexp(trace, to_nan->place.op)) {
    return;
  }
  // A probability that the model computes is 0 by underflow, not by intention.
  const std::vector<bool> learned = computed_from(trace, InputRole::Parameter);
  for (Event& event : std::span(trail.events.begin(), to_nan)) {
    const Node* node = node_of(replay, event);
    event.is_log_probability =
        node != nullptr && node->primitive == Primitive::Log &&
        std::ranges::none_of(trace.operands(event.place.op),
                             [&](const View& operand) { return learned[operand.value]; });
  }
}

bool is_deliberate(const Replay& replay, const Event& event) {
  if ((event.classes() & kNan) != 0) {
    return false;
  }
  if (event.kind == Event::Kind::Leaf) {
    return is_deliberate_leaf(replay.trace(), event);
  }
  if (event.kind != Event::Kind::Birth || event.place.slot == kNone) {
    return false;
  }
  const Node& node = replay.body(event.place.op)->node(event.place.slot);
  if (node.primitive == Primitive::Constant) {
    return classify(node.value) != kFinite;  // A finite one overflowed in its type.
  }
  return event.is_log_probability || (node.primitive == Primitive::Log &&
                                      reads_constants_alone(replay.trace(), event.place.op));
}

const Event* first_fault(const Replay& replay, const Trail& trail) {
  // Leaves whose infinities count as deliberate, until their use shows that they are no masks.
  const Event* state = nullptr;
  const Event* data = nullptr;
  bool may_be_data = false;
  const Event* fallback = nullptr;
  for (const Event& event : trail.events) {
    if (event.kind == Event::Kind::InfToNan) {
      // All earlier events were deliberate. But a mask does not belong in a matrix product.
      if (state != nullptr && is_product(replay, event)) {
        return state;
      }
      if (takes_exponent(replay.trace(), event.place.op)) {
        return &event;
      }
      if (data == nullptr && may_be_data) {
        throw Omitted();
      }
      return data == nullptr ? &event : data;
    }
    if (event.kind != Event::Kind::InfRecreated && !is_deliberate(replay, event)) {
      return &event;
    }
    const Input* input =
        event.kind == Event::Kind::Leaf ? input_of(replay.trace(), event.value) : nullptr;
    if (input != nullptr && is_state(input->role)) {
      state = &event;
    }
    if (event.kind == Event::Kind::Leaf) {
      data = looks_like_data(replay.trace(), event) ? &event : data;
      // An excerpt of data may hold only one finite value too.
      may_be_data = may_be_data || !replay.trace().extent(event.value).is_whole();
    }
    if (fallback == nullptr || event.kind == Event::Kind::InfRecreated) {
      fallback = &event;
    }
  }
  return fallback;
}

}  // namespace nanhunt
