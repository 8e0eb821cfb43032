#include "audit/risky_node.h"

#include <algorithm>

#include "audit/layers.h"
#include "audit/singular.h"
#include "audit/traps.h"

namespace nanhunt {
namespace {

constexpr int kSourceDepth = 16;

// A power can fail by its base or by its exponent, a quotient only by its divisor.
std::vector<int> critical_slots(const Node& node) {
  const bool is_quotient = node.primitive == Primitive::Div;
  return is_quotient ? std::vector{node.args[critical_arg(node)]} : node.args;
}

// For each slot of the body, whether the node's critical arguments are computed from it.
std::vector<bool> slots_behind(const Body& body, int slot) {
  std::vector<bool> behind(body.slot_count());
  for (const int arg : critical_slots(body.node(slot))) {
    behind[arg] = true;
  }
  for (; slot >= body.input_count(); --slot) {
    for (const int arg : behind[slot] ? body.node(slot).args : std::vector<int>{}) {
      behind[arg] = true;
    }
  }
  return behind;
}

bool is_risky(const Auditor& auditor, int op, int slot) {
  const Trace& trace = auditor.trace;
  const Body& body = *trace.body(op);
  const Node& node = body.node(slot);
  if (!can_be_singular(node) || !is_float(body.type(slot).dtype)) {
    return false;
  }
  if (node.primitive == Primitive::Pow) {
    const Range exponent = range_in_op(trace, {op, node.args[1]}, auditor.ranges);
    if (exponent.low == exponent.high && exponent.low >= 1) {
      return false;
    }
  }
  const std::vector<bool> behind = slots_behind(body, slot);
  for (int operand = 0; operand < body.input_count(); ++operand) {
    if (behind[operand] && auditor.from_batch[trace.operands(op)[operand].value]) {
      return true;
    }
  }
  return false;
}

// Softmax, logsumexp and attention subtract the maximum themselves, and emptiable_softmax() looks
// at their masks. A loss on class labels is skipped too.
bool guards_itself(const Body& body) {
  const auto takes_maximum = [](const Node& node) {
    return node.primitive == Primitive::Reduce && node.combine == Combine::Max;
  };
  return (has_node(&body, is_exponential) && has_node(&body, takes_maximum)) ||
         has_node(&body, [](const Node& node) { return node.labels; });
}

std::vector<int> risky_slots(const Auditor& auditor, int op) {
  const Body& body = *auditor.trace.body(op);
  std::vector<int> slots;
  if (auditor.trace.site(op).phase == Phase::Forward && !guards_itself(body)) {
    for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
      if (is_risky(auditor, op, slot)) {
        slots.push_back(slot);
      }
    }
  }
  return slots;
}

bool has_trap_on_its_line(const Auditor& auditor, int op) {
  const Frame* own = auditor.trace.location(op);
  const auto is_own = [&](const Frame& frame) {
    return own != nullptr && frame.file == own->file && frame.line == own->line;
  };
  return std::ranges::any_of(auditor.findings, [&](const Finding& finding) {
    return finding.location ? is_own(*finding.location) ||
                                  std::ranges::any_of(finding.related, is_own, &Related::frame)
                            : finding.op && finding.op->index == op;
  });
}

}  // namespace

RiskyNode::RiskyNode(Auditor& owner, const Place& at)
    : auditor(owner), trace(owner.trace), place(at), node(node_at(at)) {
  const Body& body = *trace.body(place.op);
  const std::vector<bool> behind = slots_behind(body, place.slot);
  std::vector<View> operands;
  for (int slot = 0; slot < place.slot; ++slot) {
    if (behind[slot] && body.is_input(slot)) {
      operands.push_back(trace.operands(place.op)[slot]);
    } else if (behind[slot]) {
      nodes_behind.push_back({place.op, slot});
    }
  }
  const auto is_layer = [&](int op) { return weights_of_layer(auditor.base, op) != kNone; };
  const auto is_end = [&](int op) {
    return !auditor.from_batch[trace.results(op).front().view.value] || is_layer(op);
  };
  sources = auditor.sources(operands, kSourceDepth, is_end);
  std::erase_if(sources, [&](const View& view) { return !auditor.from_batch[view.value]; });
  for (const View& source : sources) {
    const int op = trace.producer(source.value);
    if (op == kNone || trace.body(op) == nullptr) {
      continue;
    }
    if (is_layer(op)) {
      layers.push_back(trace.result_of(source.value).view);
      continue;
    }
    for (int slot = trace.body(op)->input_count(); slot < trace.body(op)->slot_count(); ++slot) {
      nodes_behind.push_back({op, slot});
    }
  }
}

bool RiskyNode::has_node_behind(const std::function<bool(const Node&)>& test) const {
  return std::ranges::any_of(nodes_behind,
                             [&](const Place& earlier) { return test(node_at(earlier)); });
}

bool RiskyNode::can_reach_singular_point() const {
  const Place argument{place.op, node.args[critical_arg(node)]};
  return reaches_singular_point(node, range_in_op(trace, argument, auditor.ranges));
}

bool RiskyNode::is_hit(Replay& preview) {
  const auto counts_in = [&](Replay& replay, const View& view) {
    return is_inexact(trace.type(view).dtype) ? replay.backend().scan(replay.read(view)) : Counts{};
  };
  const auto has_new_nan = [&](const View& operand) {
    return preview.is_changed(operand.value) &&
           counts_in(preview, operand).nan > counts_in(auditor.base, operand).nan;
  };
  const auto is_worse = [&](const Result& result) {
    return counts_in(preview, result.view).bad() > counts_in(auditor.base, result.view).bad();
  };
  const auto slopes_in = [&](Replay& replay) {
    BodyValues values(replay, place.op);
    int64_t count = 0;
    for (const int block : values.blocks()) {
      values.open(block);
      count += count_infinite_slopes(values, place.slot);
    }
    return count;
  };
  try {
    if (!preview.reads_changed(place.op) ||
        std::ranges::any_of(trace.operands(place.op), has_new_nan)) {
      return false;
    }
    if (!recorded_slopes_) {
      recorded_slopes_ = slopes_in(auditor.base);
    }
    return std::ranges::any_of(trace.results(place.op), is_worse) ||
           slopes_in(preview) > *recorded_slopes_;
  } catch (const Unavailable&) {
    return false;
  }
}

bool RiskyNode::triggers(const Perturbation& perturbation) {
  if (replays_left_ == 0 || perturbation.buffers.empty()) {
    return false;
  }
  if (Replay preview = auditor.preview(perturbation); !is_hit(preview)) {
    return false;
  }
  --replays_left_;
  return confirm(perturbation, false);
}

void RiskyNode::settle_for_masked() {
  if (masked_) {
    confirm(*masked_, true);
  }
}

// If a label of 0 multiplies the NaN, blame names that product. Keep such a perturbation as a last
// resort: another usually shows the op's own fault, whose fix cures both.
bool RiskyNode::confirm(const Perturbation& perturbation, bool even_if_masked) {
  return auditor.confirm(perturbation, [&](const Fault& fault) {
    const int op = written_op(trace, fault.event.place.op);
    if (op == kNone || !trace.same_call(op, place.op)) {
      return false;
    }
    if (even_if_masked || !fault.event.only_discarded()) {
      return true;
    }
    if (!masked_) {
      masked_ = perturbation;
    }
    return false;
  }) != nullptr;
}

void traps::unguarded_maths(Auditor& auditor) {
  for (const int op :
       auditor.calls([&](int call) { return !risky_slots(auditor, call).empty(); })) {
    for (const int slot : risky_slots(auditor, op)) {
      if (has_trap_on_its_line(auditor, op)) {
        break;
      }
      RiskyNode risky(auditor, {op, slot});
      if (!count_is_zero(risky) && !norm_is_zero(risky) && !activation_is_large(risky)) {
        risky.settle_for_masked();
      }
    }
  }
}

}  // namespace nanhunt
