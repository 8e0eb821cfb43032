// An op with a pole or a limited domain, whose bad results a selection discards too late: the
// gradient, or a product with a mask, is still NaN.
#include <algorithm>

#include "audit/singular.h"
#include "audit/traps.h"
#include "blame/discarded.h"

namespace nanhunt::traps {
namespace {

constexpr int kBranchDepth = 5;
constexpr int kConditionDepth = 6;
constexpr size_t kMostShared = 3;
constexpr int kMostReplays = 3;
// How far beyond this batch's values, or the condition's threshold, a later batch may go.
constexpr double kReach = 8;

bool is_singular(BodyValues& values, int slot) {
  return values.in_any_block([&] {
    return values.replay().backend().scan(values.at(slot)).bad() > 0 ||
           count_infinite_slopes(values, slot) > 0;
  });
}

class SelectionSearch {
 public:
  SelectionSearch(Auditor& auditor, int op, const View& condition, const View& branch)
      : auditor_(auditor),
        trace_(auditor.trace),
        op_(op),
        tested_(auditor.sources(condition, kConditionDepth)) {
    for (const View& view : auditor.sources(branch, kBranchDepth)) {
      const int producer = trace_.producer(view.value);
      if (producer != kNone && auditor.varies[view.value] && is_float(trace_.type(view).dtype) &&
          has_node(trace_.body(producer), can_be_singular)) {
        risky_ops_.push_back(producer);
      }
    }
  }

  void run() {
    for (const int risky_op : risky_ops_) {
      std::vector<View> shared;
      bool has_guard = false;
      for (const View& operand : trace_.operands(risky_op)) {
        for (const View& source : auditor_.sources(operand, kConditionDepth)) {
          const int producer = trace_.producer(source.value);
          const bool selected = producer != kNone && is_selection(trace_, producer) &&
                                has_node(trace_.body(producer), Primitive::Select);
          const bool is_tested = auditor_.varies[source.value] &&
                                 std::ranges::count(tested_, source.value, &View::value) > 0;
          has_guard = has_guard || selected || is_tested;
          if (is_tested && !selected && trace_.type(source).dtype != DType::Bool) {
            shared.push_back(source);
          }
        }
      }
      shared.resize(std::min(shared.size(), kMostShared));
      const auto triggers = [&](const View& view) { return try_tested_value(risky_op, view); };
      if (!std::ranges::any_of(shared, triggers) && !has_guard) {
        try_masked_element(risky_op);
      }
    }
  }

 private:
  bool is_masking() const { return is_plain_product(trace_, op_); }

  // Changes a tensor that both the condition and the op read, so that any guard acts as in
  // training.
  bool try_tested_value(int risky_op, const View& view) {
    const Layout layout = trace_.layout(view);
    if (layout.size() == 0 || is_complex(trace_.type(view).dtype)) {
      return false;
    }
    std::vector<double> values = {-1, 0, 1, -2, 2};
    double scale = auditor_.base.backend().scan(auditor_.base.read(view)).max_abs;
    for (const double threshold : auditor_.constants_in(
             {tested_.begin(), tested_.begin() + std::min<size_t>(2, tested_.size())})) {
      values.push_back(threshold);
      scale = std::max(scale, std::fabs(threshold));
    }
    values.insert(values.end(), {kReach * std::ceil(scale), -kReach * std::ceil(scale)});

    // Change the first element, which every broadcast includes. To make a norm 0, change its whole
    // row.
    Layout element{Shape(layout.shape.size(), 1), layout.strides, layout.offset};
    Layout line = element;
    if (!line.shape.empty()) {
      line.shape.back() = layout.shape.back();
    }
    const auto with = [&](const Layout& part, double value, const char* where) {
      return triggers(risky_op, view.value, part, value, where);
    };
    return std::ranges::any_of(values,
                               [&](double value) { return with(element, value, "an element"); }) ||
           (line != element && with(line, 0, "a row"));
  }

  // The condition is a separate mask from the batch. What it discards is padding, which may be 0.
  void try_masked_element(int risky_op) {
    if (is_masking() || !auditor_.from_batch[tested_.front().value]) {
      return;
    }
    const Body& body = *trace_.body(risky_op);
    for (const Node& node : body.nodes()) {
      const int operand =
          can_be_singular(node) ? operand_behind(body, node.args[critical_arg(node)]) : kNone;
      if (operand == kNone) {
        continue;
      }
      for (const auto& [value, discarded] :
           discarded_elements(auditor_.base, {op_}, {risky_op}, operand)) {
        if (any(discarded) && auditor_.varies[value] &&
            triggers(risky_op, value, {{}, {}, first_marked(discarded)}, 0, "a masked element")) {
          return;
        }
      }
    }
  }

  bool triggers(int risky_op, int value, const Layout& part, double other, const char* where) {
    const DType dtype = trace_.values[value].dtype;
    const double held = is_float(dtype) ? round_to(dtype, other) : std::round(other);
    if (replays_ == kMostReplays || !std::isfinite(held) || !auditor_.ranges[value].holds(held)) {
      return false;
    }
    Perturbation perturbation = auditor_.perturbation(value, part, [&](double) { return held; });
    perturbation.description = cat(where, " of ", auditor_.name_of(value), " is ", number(held));
    if (!fails_in_preview(risky_op, perturbation)) {
      return false;
    }
    ++replays_;
    return auditor_.confirm(perturbation, {CauseId::UnsafeWhere, CauseId::MaskedMultiply}) !=
           nullptr;
  }

  bool fails_in_preview(int risky_op, const Perturbation& perturbation) const {
    Replay changed = auditor_.preview(perturbation);
    BodyValues values(changed, risky_op);
    const Body& body = values.whole_body();
    try {
      bool singular = false;
      for (int slot = body.input_count(); slot < body.slot_count() && !singular; ++slot) {
        singular = can_be_singular(body.node(slot)) && is_float(body.type(slot).dtype) &&
                   is_singular(values, slot);
      }
      const View& result = trace_.results(op_).front().view;
      return singular && (is_masking() || changed.backend().scan(changed.read(result)).nan == 0);
    } catch (const Unavailable&) {
      return false;
    }
  }

  Auditor& auditor_;
  const Trace& trace_;
  int op_;
  std::vector<View> tested_;  // The condition, and what it is computed from.
  std::vector<int> risky_ops_;
  int replays_ = 0;
};

// The operands that say what to keep: a bool, or a factor made of one.
std::vector<View> conditions_of(const Auditor& auditor, int op) {
  const Trace& trace = auditor.trace;
  const bool selects = is_selection(trace, op) && has_node(trace.body(op), Primitive::Select);
  if (trace.site(op).phase != Phase::Forward || trace.results(op).empty() ||
      !is_float(trace.type(trace.results(op).front().view).dtype) ||
      !(selects || is_plain_product(trace, op))) {
    return {};
  }
  std::vector<View> conditions;
  for (const View& operand : trace.operands(op)) {
    const Range& range = auditor.ranges[operand.value];
    if (selects ? trace.type(operand).dtype == DType::Bool : range.low == 0 && range.high == 1) {
      conditions.push_back(operand);
    }
  }
  return conditions;
}

}  // namespace

void unguarded_where(Auditor& auditor) {
  for (const int op :
       auditor.calls([&](int call) { return !conditions_of(auditor, call).empty(); })) {
    for (const View& condition : conditions_of(auditor, op)) {
      for (const View& branch : auditor.trace.operands(op)) {
        if (branch.value != condition.value) {
          SelectionSearch(auditor, op, condition, branch).run();
        }
      }
    }
  }
}

}  // namespace nanhunt::traps
