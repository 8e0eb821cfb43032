#include "compare/step_comparison.h"

#include "blame/symptom.h"
#include "compare/op_comparison.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr size_t kMostDifferences = 100;

void add(Comparison& comparison, Difference difference) {
  ++comparison.difference_total;
  if (!comparison.first_fault && difference.reason != MismatchKind::Rounding) {
    comparison.first_fault = difference;
  }
  if (comparison.differences.size() < kMostDifferences) {
    comparison.differences.push_back(std::move(difference));
  }
}

std::string outcome_of(const Replay& replay, int op) {
  if (replay.stop() && replay.stop()->op == op) {
    return "an error (" + replay.stop()->message + ")";
  }
  Counts all;
  for (const Result& result : replay.trace().results(op)) {
    all.merge(replay.counts(result.view.value).value_or(Counts{}));
  }
  return all.bad() > 0 ? to_string(all) : "finite values";
}

// The first op that fails in only one of the two replays, or kNone.
int first_mismatch(const Replay& first, const Replay& second) {
  const Trace& trace = first.trace();
  for (int op = 0; op < trace.op_count(); ++op) {
    const auto stops = [&](const Replay& replay) {
      return replay.stop() && replay.stop()->op == op;
    };
    const auto is_bad = [&](const Replay& replay) {
      return std::ranges::any_of(trace.results(op), [&](const Result& result) {
        return replay.counts(result.view.value).value_or(Counts{}).bad() > 0;
      });
    };
    if (stops(first) != stops(second) || is_bad(first) != is_bad(second)) {
      return op;
    }
    if (stops(first)) {
      break;
    }
  }
  return kNone;
}

// Two replays on one device must agree.
void add_hardware_mismatch(Comparison& comparison, const Replay& earlier, const Replay& first) {
  const Trace& trace = first.trace();
  const std::string name(first.backend().name());
  if (const int op = first_mismatch(earlier, first); op != kNone && !comparison.first_fault) {
    add(comparison, {summarize(trace, op), true, MismatchKind::Hardware, name,
                     cat("in two replays ", name, " gave ", outcome_of(earlier, op), " and then ",
                         outcome_of(first, op), ", so suspect its hardware")});
    std::ranges::stable_sort(comparison.differences, {},
                             [](const Difference& each) { return each.op.index; });
  }
}

void add_rounding_mismatch(Comparison& comparison, const Replay& first, const Replay& second) {
  const Trace& trace = first.trace();
  const std::string_view name = first.backend().name();
  if (const int op = first_mismatch(first, second); op != kNone && comparison.differences.empty()) {
    add(comparison,
        {summarize(trace, op), true, MismatchKind::Rounding, "",
         cat(name, " gives ", outcome_of(first, op), " and ", comparison.device, " gives ",
             outcome_of(second, op),
             "; from the same operands they agreed, so the rounding of earlier ops decides")});
  }
}

}  // namespace

Comparison compare_devices(Session& session, const Replay& earlier, Backend& second) {
  const Trace& trace = session.trace();
  Comparison comparison;
  comparison.device = second.name();

  std::optional<OpComparer> comparer;
  const auto compare = [&](int op) {
    if (trace.body(op) != nullptr) {
      ++comparison.ops_compared;
      if (std::optional<Difference> difference = comparer->compare(op)) {
        add(comparison, std::move(*difference));
      }
    }
  };
  session.set_task("comparing");
  ReplayOptions options = session.replay_options();
  options.on_op = compare;
  Replay first(trace, session.backend(), options);
  comparer.emplace(first, second, session.settings().threads);
  first.run();
  if (first.stop()) {
    compare(first.stop()->op);
  }

  session.set_task("replaying on " + comparison.device);
  Replay alone(trace, second, session.replay_options());
  alone.run();
  comparison.loss = loss_of(alone);
  if (const std::optional<Symptom> symptom = find_symptom(alone)) {
    comparison.symptom = describe(alone, *symptom);
  }
  // A transient fault of the second device must not be taken for rounding.
  if (first_mismatch(first, alone) != kNone) {
    Replay again(trace, second, session.replay_options());
    again.run();
    add_hardware_mismatch(comparison, alone, again);
  }
  add_hardware_mismatch(comparison, earlier, first);
  add_rounding_mismatch(comparison, first, alone);
  return comparison;
}

}  // namespace nanhunt
