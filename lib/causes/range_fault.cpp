#include "causes/range_fault.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "blame/indexing.h"

namespace nanhunt {

namespace {

constexpr double kLeastChance = 0.05;

std::string here_and_elsewhere(const RuleContext& context, const RangeFault& fault) {
  const std::string& framework = context.trace.summary.framework;
  if (context.event.kind != Event::Kind::Raise) {
    return framework == "jax" ? "here the op silently gave NaN, as it does on every device"
                              : "here the op silently gave NaN; the ordinary CPU kernel checks its "
                                "indexes, and would raise instead";
  }
  if (framework == "tensorflow") {
    return fault.labels ? "here the op raised; on a GPU or under XLA it would silently give NaN"
                        : "here the op raised; a GPU would silently read zeros or skip the write, "
                          "and XLA would clamp a read";
  }
  return framework == "pytorch"
             ? "here the op raised; on a GPU that is a device-side assert, reported at some later "
               "call"
             : "here the op raised; another device may give NaN or zeros instead";
}

std::optional<RangeFault> range_fault_in(RuleContext& context, BodyValues& values) {
  const Body& body = values.body();
  for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
    const Node& node = body.node(slot);
    const bool may_raise = node.out_of_range == OutOfRange::Raise || values.op() != context.op;
    const bool is_candidate = context.event.kind == Event::Kind::Raise
                                  ? is_indexing(node) && may_raise
                                  : slot == context.event.place.slot;
    std::optional<BadIndexes> bad = is_candidate ? find_bad_indexes(values, slot) : std::nullopt;
    if (!bad) {
      continue;
    }
    const std::vector<double> indexes = values.at(bad->index_slot).values();
    std::set<double> distinct;
    for (size_t i = 0; i < indexes.size(); ++i) {
      if (bad->elements[i] != 0) {
        distinct.insert(indexes[i]);
      }
    }
    // A newly added class is also one too large. Labels look 1-based only if, among enough of them,
    // none is 0.
    const auto length = static_cast<double>(bad->axis_length);
    const double chance_of_no_zero =
        std::pow(length / (length + 1), static_cast<double>(indexes.size()));
    const bool one_based = node.labels && distinct == std::set{length} &&
                           std::ranges::min(indexes) == 1 && chance_of_no_zero < kLeastChance;
    return RangeFault{
        {context.event.kind, {values.op(), bad->index_slot}, kNone, std::move(bad->elements)},
        bad->axis_length,
        node.labels,
        node.wrap,
        one_based,
        {distinct.begin(), distinct.end()}};
  }
  return std::nullopt;
}

}  // namespace

std::optional<RangeFault> find_range_fault(RuleContext& context) {
  const Trace& trace = context.trace;
  if (context.event.kind != Event::Kind::Raise) {
    if (!context.is_birth_at({Primitive::Gather})) {
      return std::nullopt;
    }
    BodyValues whole(context.replay, context.op);  // All bad indexes count, not one block's.
    return range_fault_in(context, whole);
  }
  if (!trace.is_raising_test(context.op)) {
    return trace.body(context.op) == nullptr ? std::nullopt
                                             : range_fault_in(context, context.values());
  }
  // A check may be compiled into the op that it guards, as checkify's is.
  Elements elements(context.replay);
  const std::optional<Element> test =
      comparison_behind(elements, elements.of(trace.operands(context.op).front(), 0));
  if (!test) {
    return std::nullopt;
  }
  BodyValues values(context.replay, test->place.op);
  return range_fault_in(context, values);
}

Explanation explain_range_fault(RuleContext& context, const RangeFault& fault,
                                const std::string& noun) {
  std::vector<std::string> values;
  values.reserve(fault.values.size());
  for (const double value : fault.values) {
    values.push_back(cat(std::fixed, std::setprecision(0), value));
  }
  const int64_t lowest = fault.wraps ? -fault.length : 0;
  Explanation explanation{
      {.headline = "",
       .label = cat(noun, " ", listed(values, 4), values.size() > 1 ? " are" : " is",
                    " outside the valid range [", lowest, ", ", fault.length, ")"),
       .details = {{"values", fault.values},
                   {"valid_range",
                    std::vector{static_cast<double>(lowest), static_cast<double>(fault.length)}}}},
      {.wrong_element =
           WrongElement{
               Elements(context.replay).of(fault.indexes.place, first_marked(fault.indexes.marks)),
               WrongElement::Kind::Outside, static_cast<double>(lowest),
               static_cast<double>(fault.length - 1)},
       .shown = fault.indexes}};
  explanation.notes.push_back(cat(counted(count_marked(fault.indexes.marks), noun), " of ",
                                  fault.indexes.marks.size(), " out of range"));
  if (fault.looks_one_based) {
    explanation.notes.push_back(
        cat("none is 0 and the largest is ", fault.length, ", as if they were 1-based"));
  }
  explanation.notes.push_back(here_and_elsewhere(context, fault));
  return explanation;
}

}  // namespace nanhunt
