#include "blame/compiled_failure.h"

#include <algorithm>

#include "replay/edits.h"

namespace nanhunt {
namespace {

// Limits on the search: the calls that it isolates, and the calls it drops for another failure.
constexpr size_t kMostNeededCalls = 4;
constexpr int kMostWrongCalls = 3;

std::optional<Counts> counts_of_view(Replay& replay, const View& view) {
  const Trace& trace = replay.trace();
  const Result& result = trace.result_of(view.value);
  const std::optional<Counts> counts = replay.known_counts(view.value);
  if (!counts || trace.layout(view) == trace.layout(result.view) ||
      (counts->bad() == 0 && result.base == kNone)) {
    return counts;
  }
  try {
    return replay.backend().scan(replay.read(view));
  } catch (const Unavailable&) {
    return std::nullopt;
  }
}

// The ops in regions that the results follow from, in order.
std::vector<int> compiled_ops_behind(const Trace& trace,
                                     std::span<const CompiledResult* const> results) {
  std::vector<bool> is_needed(trace.values.size());
  for (const CompiledResult* result : results) {
    is_needed[result->view.value] = true;
  }
  std::vector<int> ops;
  for (int op = trace.op_count() - 1; op >= 0; --op) {
    if (std::ranges::any_of(trace.results(op),
                            [&](const Result& result) { return is_needed[result.view.value]; })) {
      trace.for_each_read(op, [&](int value) { is_needed[value] = true; });
      if (trace.site(op).region != kNone) {
        ops.push_back(op);
      }
    }
  }
  std::ranges::reverse(ops);
  return ops;
}

std::vector<const CompiledResult*> results_in_order(const Trace& trace) {
  std::vector<const CompiledResult*> results;
  for (const Region& region : trace.regions) {
    for (const CompiledResult& result : region.results) {
      if (!trace.is_leaf(result.view.value)) {
        results.push_back(&result);
      }
    }
  }
  std::ranges::stable_sort(results, {},
                           [](const CompiledResult* result) { return result->view.value; });
  return results;
}

// Whether the replay's symptom is only inherited from the compiled run. After a bad result, opaque
// ops, pins and a check that raised still hold what that run gave them.
bool is_left_by_compiled_run(Replay& base, const CompiledFailure& failure, const Symptom& symptom) {
  const Trace& trace = base.trace();
  std::vector<bool> follows(trace.values.size());
  for (const CompiledResult* result : failure.bad) {
    follows[result->view.value] = true;
  }
  for (int op = 0; op < trace.op_count(); ++op) {
    bool reads_one = false;
    trace.for_each_read(op, [&](int value) { reads_one = reads_one || follows[value]; });
    if (op == symptom.raised_op) {
      return reads_one && !base.stop();
    }
    for (const Result& result : trace.results(op)) {
      const int value = result.view.value;
      follows[value] = follows[value] || reads_one;
      const bool is_own =
          !trace.site(op).is_stored() && base.counts(value).value_or(Counts{}).bad() > 0;
      if (follows[value] && base.is_pinned(value) && !is_own && trace.extent(value).is_whole() &&
          base.backend().scan(base.read(result.view)).bad() > 0) {
        return true;
      }
    }
  }
  return false;
}

// How the bad results of a what-if compare with those of the compiled run.
enum class Match : uint8_t { Fewer, More, Same, SameCounts };

class OptimisationSearch {
 public:
  OptimisationSearch(Replay& base, const CompiledFailure& failure)
      : base_(base), trace_(base.trace()), failure_(failure) {}

  Reproduction run() {
    std::vector<int> ops = compiled_ops_behind(trace_, failure_.bad);
    std::erase_if(ops, [&](int op) {
      return trace_.body(op) == nullptr || !trace_.extent_of_op(op).is_whole();
    });
    std::multimap<Match, ByCall, std::greater<>> ranked;
    for (const std::vector<Optimisation>& set : optimisations_of(base_, ops)) {
      for (const Optimisation& each : set) {
        if (std::ranges::count(found_.tried, each.kind) == 0) {
          found_.tried.push_back(each.kind);
        }
      }
      ranked.emplace(match_of(optimised(trace_, set)), by_call(set));
    }
    for (auto& [match, calls] : ranked) {
      if (match == Match::Fewer || find_among(std::move(calls))) {
        break;
      }
    }
    return std::move(found_);
  }

 private:
  // The changes, grouped by the call in the source: a compiler treats all runs of a call alike.
  using ByCall = std::vector<std::vector<Optimisation>>;

  ByCall by_call(const std::vector<Optimisation>& set) const {
    ByCall calls;
    std::map<std::tuple<int, int, int>, size_t> numbers;
    for (const Optimisation& each : set) {
      const std::tuple key(trace_.ops[each.reader.op].site, each.reader.slot, each.arg);
      const size_t number = numbers.emplace(key, calls.size()).first->second;
      calls.resize(numbers.size());
      calls[number].push_back(each);
    }
    return calls;
  }

  // The changes of the `chosen` calls, and then of all calls before `end`.
  static std::vector<Optimisation> gather(const ByCall& calls, const std::vector<size_t>& chosen,
                                          size_t end) {
    std::vector<Optimisation> all;
    for (size_t i = 0; i < chosen.size() + end; ++i) {
      const auto& call = calls[i < chosen.size() ? chosen[i] : i - chosen.size()];
      all.insert(all.end(), call.begin(), call.end());
    }
    return all;
  }

  Match match_of(WhatIf edits) {
    ++found_.replays;
    Replay trial(base_, std::move(edits));
    trial.run();
    bool has_same_counts = true;
    for (const CompiledResult* result : failure_.bad) {
      const Counts counts = counts_of_view(trial, result->view).value_or(Counts{});
      if (counts.bad() == 0) {
        return Match::Fewer;
      }
      has_same_counts = has_same_counts && counts.nan == result->recorded.nan &&
                        counts.bad() == result->recorded.bad();
    }
    if (std::ranges::any_of(failure_.finite, [&](const CompiledResult* result) {
          return counts_of_view(trial, result->view).value_or(Counts{}).bad() > 0;
        })) {
      return Match::More;
    }
    return has_same_counts ? Match::SameCounts : Match::Same;
  }

  bool fails_with(const std::vector<Optimisation>& optimisations) {
    return match_of(optimised(trace_, optimisations)) != Match::Fewer;
  }

  // Bisects for the last call that the failure needs, then for the one before it, and so on. Gives
  // those calls, and how many calls from the start are still needed beside them.
  std::pair<std::vector<size_t>, size_t> narrow(const ByCall& calls) {
    std::vector<size_t> needed;
    size_t end = calls.size();
    while (end > 0 && needed.size() < kMostNeededCalls) {
      for (size_t too_few = 0; end - too_few > 1;) {
        const size_t middle = too_few + (end - too_few) / 2;
        (fails_with(gather(calls, needed, middle)) ? end : too_few) = middle;
      }
      needed.push_back(--end);
      if (end > 0 && fails_with(gather(calls, needed, 0))) {
        end = 0;
      }
    }
    return {needed, end};
  }

  // A control replay. An edit drops the pins after it, and the replay's own rounding may then fail.
  bool fails_unedited(const WhatIf& edits) {
    WhatIf control;
    for (const auto& [op, edit] : edits.ops) {
      Editor(trace_, control).touch(op);
    }
    return match_of(std::move(control)) != Match::Fewer;
  }

  bool find_among(ByCall calls) {
    for (int wrong = 0; wrong < kMostWrongCalls; ++wrong) {
      const auto [needed, end] = narrow(calls);
      std::vector<Optimisation> chosen = gather(calls, needed, end);
      const WhatIf edits = optimised(trace_, chosen);
      const Match match = match_of(edits);
      if (match >= Match::Same && !fails_unedited(edits)) {
        found_.optimisations = std::move(chosen);
        found_.other_places = static_cast<int>(needed.size() + end) - 1;
        found_.has_same_counts = match == Match::SameCounts;
        return true;
      }
      // This call causes another failure than the recorded one, and may hide it, so drop the call.
      calls.erase(calls.begin() + static_cast<std::ptrdiff_t>(needed.front()));
      if (calls.empty() || !fails_with(gather(calls, {}, calls.size()))) {
        break;
      }
    }
    return false;
  }

  Replay& base_;
  const Trace& trace_;
  const CompiledFailure& failure_;
  Reproduction found_;
};

}  // namespace

std::optional<CompiledFailure> find_compiled_failure(Replay& base,
                                                     const std::optional<Symptom>& symptom) {
  const Trace& trace = base.trace();
  CompiledFailure failure;
  for (const CompiledResult* result : results_in_order(trace)) {
    const bool is_bad = result->recorded.bad() > 0;
    const Result& own = trace.result_of(result->view.value);
    // If the first bad result was bad op by op too, the compiler is not at fault. Later results
    // prove nothing, since they may have been recorded from the first.
    if (is_bad && failure.bad.empty() && own.recorded && own.recorded->bad() > 0 &&
        trace.layout(own.view) == trace.layout(result->view)) {
      if (own.recorded->nan > 0) {
        return std::nullopt;
      }
    } else if (const auto counts = counts_of_view(base, result->view);
               counts && counts->bad() == 0) {
      (is_bad ? failure.bad : failure.finite).push_back(result);
    }
  }
  if (failure.bad.empty() ||
      (symptom && base.has_run() && !is_left_by_compiled_run(base, failure, *symptom))) {
    return std::nullopt;
  }
  for (const int op : compiled_ops_behind(trace, std::span(failure.bad).first(1))) {
    std::erase(failure.regions, trace.site(op).region);
    failure.regions.insert(failure.regions.begin(), trace.site(op).region);
  }
  return failure.regions.empty() ? std::nullopt : std::optional(std::move(failure));
}

Reproduction reproduce(Replay& base, const CompiledFailure& failure) {
  return OptimisationSearch(base, failure).run();
}

}  // namespace nanhunt
