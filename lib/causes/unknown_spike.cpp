// Where no cause fits a spike: what moved most, as a place to start from.
#include <algorithm>

#include "blame/structure.h"
#include "causes/optimizer_origins.h"
#include "causes/rules.h"

namespace nanhunt::rules {
namespace {

constexpr size_t kMostListed = 3;
constexpr double kLeastChange = 0.02;
constexpr double kLeastGain = 2;

// A parameter or an op, with how much it moved.
struct RankedChange {
  double amount = 0;
  std::string name;
  std::string figures;
  int op = kNone;
};

std::vector<RankedChange> largest_of(std::vector<RankedChange> changes) {
  std::erase_if(changes, [](const RankedChange& change) { return !(change.amount > 0); });
  std::ranges::stable_sort(changes, std::greater<>(), &RankedChange::amount);
  changes.resize(std::min(changes.size(), kMostListed));
  return changes;
}

// Of the history's norms, the last from before the spike began.
std::optional<double> norm_before(const SpikeContext& context, NormsByName which,
                                  const Input& input) {
  std::optional<double> before;
  for (const auto& [step, norm] : earlier_norms(context.trace, which, input.name)) {
    before = step <= context.spike.since || !before ? norm : before;
  }
  return before;
}

std::vector<RankedChange> by_norm(SpikeContext& context) {
  std::vector<RankedChange> changes;
  for (const Input& input : context.trace.inputs) {
    if (const std::optional<double> before =
            norm_before(context, &EarlierStep::parameter_norms, input)) {
      const double now = context.norm_of(input);
      const double change = std::fabs(now - *before) / std::max(now, *before);
      changes.push_back({change < kLeastChange ? 0 : std::fabs(now - *before), input.name,
                         cat("from ", roughly(*before), " to ", roughly(now))});
    }
  }
  return changes;
}

std::vector<RankedChange> by_gradient(SpikeContext& context) {
  std::vector<RankedChange> changes;
  for (const Input& input : context.trace.inputs) {
    const auto now = context.gradient_norms().find(input.name);
    if (now == context.gradient_norms().end()) {
      continue;
    }
    const std::optional<double> before = norm_before(context, &EarlierStep::gradient_norms, input);
    changes.push_back(
        {now->second - before.value_or(0), input.name,
         cat(before ? cat("from ", roughly(*before), " to ") : "", roughly(now->second))});
  }
  return changes;
}

std::vector<RankedChange> by_update(SpikeContext& context) {
  std::vector<RankedChange> changes;
  for (const Update& update : context.updates()) {
    changes.push_back({update.relative_size, update.parameter->name,
                       cat("by ", roughly(100 * update.relative_size), "%")});
  }
  return changes;
}

bool amplifies(const Node& node) {
  using enum Primitive;
  return sums_products(node) || node.primitive == Mul || node.primitive == Div ||
         node.primitive == Exp;
}

// The forward ops whose results are largest against their operands.
std::vector<RankedChange> by_gain(SpikeContext& context) {
  const Trace& trace = context.trace;
  const std::vector<bool> from_batch = computed_from(trace, InputRole::Batch);
  const std::vector<bool> from_parameters = computed_from(trace, InputRole::Parameter);
  const auto largest = [&](const View& view) {
    if (!from_batch[view.value] || !is_float(trace.type(view).dtype) ||
        !trace.extent(view.value).is_whole()) {
      return 0.0;
    }
    return trace.is_leaf(view.value)
               ? context.replay.backend().scan(context.replay.read(view)).max_abs
               : context.replay.known_counts(view.value).value_or(Counts{}).max_abs;
  };
  std::vector<RankedChange> changes;
  for (int op = 0; op < trace.op_count(); ++op) {
    // Masks are large on purpose, and so are the logs of small probabilities.
    if (trace.site(op).phase != Phase::Forward || trace.results(op).empty() ||
        !from_parameters[trace.results(op).front().view.value] ||
        !has_node(trace.body(op), amplifies) || has_node(trace.body(op), Primitive::Log)) {
      continue;
    }
    double before = 0;
    for (const View& operand : trace.operands(op)) {
      before = std::max(before, largest(operand));
    }
    const double after = largest(trace.results(op).front().view);
    const std::string& scope = trace.site(op).scope;
    if (before > 0 && after > kLeastGain * before) {
      changes.push_back({after / before,
                         op_and_location(trace, op) + (scope.empty() ? "" : " in " + scope),
                         cat("from ", roughly(before), " to ", roughly(after)), op});
    }
  }
  return changes;
}

void add_largest_changes(SpikeContext& context, SpikeExplanation& found) {
  struct Kind {
    const char* key;
    const char* words;
    std::vector<RankedChange> (*find)(SpikeContext&);
  };
  constexpr auto kKinds = std::to_array<Kind>({
      {"moved_parameters", "the norms of these parameters moved most: ", by_norm},
      {"moved_gradients", "the norms of these gradients rose most: ", by_gradient},
      {"moved_ops", "these ops enlarge their input most: ", by_gain},
      {"updated_parameters", "this step's update moves these most: ", by_update},
  });
  for (const Kind& kind : kKinds) {
    const std::vector<RankedChange> changes = kind.find(context);
    std::vector<std::string> names;
    std::vector<std::string> phrases;
    for (const RankedChange& change : largest_of(changes)) {
      names.push_back(change.name);
      phrases.push_back(cat(change.name, change.op == kNone ? " (" : " ", change.figures,
                            change.op == kNone ? ")" : ""));
    }
    if (!names.empty()) {
      found.explanation.notes.push_back(kind.words + listed(phrases));
      found.explanation.details[kind.key] = names;
    } else if (!changes.empty() && kind.find == by_norm) {
      found.explanation.notes.emplace_back("no parameter's norm has moved by 2%");
    }
  }
}

void note_last_update(SpikeContext& context, Explanation& explanation) {
  if (!context.is_of_loss() || !context.removes_rise(context.taken_back().loss)) {
    return;
  }
  const LineSearch& back = context.taken_back();
  const std::optional<Outliers>& outliers = context.outliers();
  explanation.notes.push_back(
      cat(outliers ? cat("the batch and the state together: the harm shows in ",
                         numbered("row", outliers->rows), ", but ")
                   : "the last updates did the harm: ",
          context.on_replay(last_updates(back.multiple) + " taken back", back.loss)));
}

int op_of_loss(const Trace& trace) {
  const auto loss = std::ranges::find(trace.outputs, OutputRole::Loss, &Output::role);
  return loss == trace.outputs.end() ? kNone : trace.producer(loss->view.value);
}

}  // namespace

std::optional<SpikeExplanation> unknown_spike(SpikeContext& context) {
  SpikeExplanation found{
      .explanation = {{.headline = context.why_unusable().empty()
                                       ? "the run spiked, for no reason that nanhunt knows"
                                       : "the run spiked, and this trace cannot show why",
                       .label = "makes the loss",
                       .advice = "Look at what changed in the data or the program after step " +
                                 std::to_string(context.spike.since) +
                                 "; `nanhunt history` shows what moved first"},
                      {}},
      .op = context.why_unusable().empty() ? context.loss_op() : op_of_loss(context.trace),
      .confirmed = {std::nullopt, "no cause is known"}};
  if (!context.why_unusable().empty()) {
    context.limits = {context.why_unusable()};
  }
  try {
    note_last_update(context, found.explanation);
    add_largest_changes(context, found);
  } catch (const Unavailable& unavailable) {
    context.limits.push_back(cat("not all that moved is listed: ", unavailable.what()));
  }
  if (const std::vector<RateJump> jumps = rate_jumps(context.trace); !jumps.empty()) {
    found.explanation.notes.push_back(cat("the learning rate went from ",
                                          number(jumps.back().before), " to ",
                                          number(jumps.back().rate), " at step ", jumps.back().step,
                                          ", but nothing shows that the spike came from that"));
  }
  return found;
}

}  // namespace nanhunt::rules
