// A softmax whose mask of -Inf comes from the batch, with nothing to keep one element of a row.
#include <algorithm>

#include "audit/other_batches.h"
#include "audit/traps.h"

namespace nanhunt::traps {
namespace {

constexpr int kMaskDepth = 16;

bool makes_negative_infinity(const Node& node) {
  return node.primitive == Primitive::Constant && node.value.real() == -HUGE_VAL;
}

bool may_hold_mask(const Auditor& auditor, int value) {
  if (auditor.trace.is_leaf(value)) {
    return is_float(auditor.trace.values[value].dtype) &&
           auditor.base.backend().scan(auditor.base.buffer(value)).neginf > 0;
  }
  const Body* body = auditor.trace.body(auditor.trace.producer(value));
  return auditor.base.counts(value).value_or(Counts{}).neginf > 0 ||
         has_node(body, makes_negative_infinity) || has_node(body, Primitive::Log);
}

// Whether an exponential gets a row with no finite element.
bool has_empty_row(BodyValues& values) {
  const Body& body = values.body();
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    if (body.node(slot).primitive != Primitive::Exp || body.type(slot).shape.empty()) {
      continue;
    }
    const Mask classes = classify(values.arg(slot, 0));
    const int64_t length = body.type(slot).shape.back();
    for (auto row = classes.begin(); row != classes.end(); row += length) {
      if (std::count(row, row + length, kFinite) == 0 || std::count(row, row + length, kNan) > 0) {
        return true;
      }
    }
  }
  return false;
}

class EmptyRowSearch {
 public:
  explicit EmptyRowSearch(Auditor& auditor) : auditor_(auditor), trace_(auditor.trace) {}

  void run(int op) {
    std::vector<View> sources;
    for (const View& operand : trace_.operands(op)) {
      const std::vector<View> more = auditor_.sources(operand, kMaskDepth);
      sources.insert(sources.end(), more.begin(), more.end());
    }
    const auto is_masked = [&](const View& view) { return may_hold_mask(auditor_, view.value); };
    if (!has_node(trace_.body(op), makes_negative_infinity) &&
        std::ranges::none_of(sources, is_masked)) {
      return;
    }
    for (const Input& input : trace_.inputs) {
      const bool feeds = std::ranges::count(sources, input.view.value, &View::value) > 0;
      if (input.role != InputRole::Batch || !feeds || trace_.layout(input.view).size() == 0) {
        continue;
      }
      for (const double padding : padding_values(auditor_, input, sources)) {
        if (triggers(op, input, padding)) {
          return;
        }
      }
    }
  }

 private:
  bool triggers(int op, const Input& input, double padding) {
    const Perturbation perturbation = filled(auditor_, input, Rows::First, padding);
    try {
      Replay changed = auditor_.preview(perturbation);
      // Later layers share the mask, and the same replay would blame the first of them again.
      BodyValues values(changed, op);
      return values.in_any_block([&] { return has_empty_row(values); }) &&
             replayed_.emplace(input.view.value, padding).second &&
             auditor_.confirm(perturbation, {CauseId::FullyMaskedSoftmax}) != nullptr;
    } catch (const Unavailable&) {
      return false;
    }
  }

  Auditor& auditor_;
  const Trace& trace_;
  std::set<std::pair<int, double>> replayed_;
};

}  // namespace

void emptiable_softmax(Auditor& auditor) {
  const auto takes_exponential = [&](int op) {
    return auditor.trace.site(op).phase == Phase::Forward &&
           has_node(auditor.trace.body(op), Primitive::Exp);
  };
  EmptyRowSearch search(auditor);
  for (const int op : auditor.calls(takes_exponential)) {
    search.run(op);
  }
}

}  // namespace nanhunt::traps
