#include "diff/fork.h"

#include <climits>
#include <numeric>

#include "diff/ancestors.h"
#include "finding/wording.h"
#include "replay/edits.h"

namespace nanhunt {
namespace {

// Weights and masks have many readers.
constexpr size_t kMostPerOperand = 8;
constexpr size_t kMostForks = 3;
constexpr int kNearbyOps = 3;

class ForkSearch {
 public:
  ForkSearch(const StepPair& step, const Numbering& numbering, bool after_backward)
      : step_(step),
        numbering_(numbering),
        ancestors_{Ancestors(step, numbering, kA, after_backward),
                   Ancestors(step, numbering, kB, after_backward)} {}

  const Ancestors& ancestors(size_t side) const { return ancestors_[side]; }

  std::vector<Fork> from(const Both<std::vector<int>>& ends) const {
    std::vector<Fork> found;
    for (const Both<int>& pair :
         pair_roots({ancestors_[kA].roots(ends[kA], true), ancestors_[kB].roots(ends[kB], true)})) {
      found.push_back(described(descended(pair)));
    }
    return found;
  }

 private:
  // One op on the same operands comes first, then other ops on the same operands, then ops that
  // share one. Among the last two, the deepest has the most that agrees before it.
  std::vector<Both<int>> pair_roots(const Both<std::vector<int>>& roots) const {
    std::unordered_map<int, std::vector<int>> readers;
    for (const int root : roots[kB]) {
      for (const int group : ancestors_[kB].shared_operands(root)) {
        if (readers[group].size() < kMostPerOperand) {
          readers[group].push_back(root);
        }
      }
    }
    std::vector<std::tuple<int, int, Both<int>>> ranked;
    for (const int root : roots[kA]) {
      const std::vector<int> operands = ancestors_[kA].shared_operands(root);
      for (const int group : operands) {
        for (const int partner : readers[group]) {
          const int rank = ancestors_[kB].shared_operands(partner) != operands         ? 2
                           : ancestors_[kA].name(root) != ancestors_[kB].name(partner) ? 1
                                                                                       : 0;
          ranked.emplace_back(rank, rank == 0 ? 0 : -ancestors_[kA].depth(root),
                              Both<int>{root, partner});
        }
      }
    }
    ranked.emplace_back(3, 0, Both<int>{deepest(kA, roots[kA]), deepest(kB, roots[kB])});
    std::ranges::sort(ranked);

    std::vector<Both<int>> pairs;
    for (const auto& entry : ranked) {
      const Both<int>& pair = std::get<Both<int>>(entry);
      const auto is_like = [&](const Both<int>& known) {
        const Trace& trace = step_.trace(kA);
        return known[kA] == pair[kA] ||
               (pair[kA] != kNone && !trace.is_leaf(known[kA]) && !trace.is_leaf(pair[kA]) &&
                trace.same_call(trace.producer(known[kA]), trace.producer(pair[kA])));
      };
      if (pairs.size() < kMostForks && pair != Both<int>{kNone, kNone} &&
          std::ranges::none_of(pairs, is_like)) {
        pairs.push_back(pair);
      }
    }
    return pairs;
  }

  int deepest(size_t side, const std::vector<int>& values) const {
    return values.empty() ? kNone : std::ranges::max(values, {}, [&](int value) {
      return ancestors_[side].depth(value);
    });
  }

  bool has_same_body(const Both<int>& pair) const {
    Both<std::vector<uint64_t>> signatures;
    for (const size_t side : kSides) {
      const Trace& trace = step_.trace(side);
      if (pair[side] == kNone || trace.is_leaf(pair[side])) {
        return false;
      }
      if (const WideBody* wide = step_.wide_body(side, trace.producer(pair[side]))) {
        std::vector<uint64_t> inputs(wide->body.input_count());
        std::iota(inputs.begin(), inputs.end(), 0);
        signatures[side] = BodySignatures().of_outputs(wide->body, inputs);
      }
    }
    return signatures[kA] == signatures[kB] &&
           ancestors_[kA].name(pair[kA]) == ancestors_[kB].name(pair[kB]);
  }

  // Where the two ops are alike, the difference lies in a table, a mask or a batch that they read.
  Both<int> descended(Both<int> pair) const {
    while (has_same_body(pair)) {
      const std::optional<Both<int>> operands = unlike_operands(pair);
      if (!operands || (ancestors_[kA].is_learned((*operands)[kA]) &&
                        ancestors_[kA].is_harmless((*operands)[kA]))) {
        break;
      }
      Both<bool> is_shared{};
      for (const size_t side : kSides) {
        is_shared[side] = numbering_.is_shared(side, (*operands)[side]);
        if (stands_for_state(*operands, side)) {
          return *operands;
        }
      }
      // One of two masks may be shared with another layer, and still be the other's counterpart.
      const std::string name = ancestors_[kA].name((*operands)[kA]);
      const bool are_alike = !name.empty() && name == ancestors_[kB].name((*operands)[kB]) &&
                             is_shared[kA] != is_shared[kB];
      if ((is_shared[kA] || is_shared[kB]) && !are_alike) {
        for (const size_t side : kSides) {
          const int operand = (*operands)[side];
          if (!is_shared[side]) {
            pair[side] = deepest(side, ancestors_[side].roots({operand}, false));
          } else if (is_shared[other(side)] && ancestors_[side].is_copy(operand)) {
            pair[side] = operand;
          }
        }
        break;
      }
      pair = *operands;
    }
    return pair;
  }

  // The first that are not known to be harmless, else the first.
  std::optional<Both<int>> unlike_operands(const Both<int>& pair) const {
    Both<std::span<const View>> views;
    for (const size_t side : kSides) {
      views[side] = step_.trace(side).operands(step_.trace(side).producer(pair[side]));
    }
    std::optional<Both<int>> found;
    for (size_t i = 0; i < std::min(views[kA].size(), views[kB].size()); ++i) {
      const Both<int> operands = {ancestors_[kA].original(views[kA][i].value),
                                  ancestors_[kB].original(views[kB][i].value)};
      // The same elements in another order are a difference, unless the two views undo the order.
      const bool is_reordered =
          numbering_.number(kA, operands[kA]) != numbering_.number(kB, operands[kB]) &&
          signature_of(step_.trace(kA).layout(views[kA][i])) ==
              signature_of(step_.trace(kB).layout(views[kB][i]));
      if (is_reordered ||
          numbering_.group(kA, operands[kA]) != numbering_.group(kB, operands[kB])) {
        if (!ancestors_[kA].is_harmless(operands[kA]) &&
            !ancestors_[kB].is_harmless(operands[kB])) {
          return operands;
        }
        found = found.value_or(operands);
      }
    }
    return found;
  }

  // Whether one run reads some state where the other reads what a reset or a load has put there.
  bool stands_for_state(const Both<int>& operands, size_t side) const {
    const auto is_state_leaf = [&](size_t own) {
      const Input* input = input_of(step_.trace(own), operands[own]);
      return input != nullptr && is_state(input->role);
    };
    return is_state_leaf(side) && !is_state_leaf(other(side)) &&
           !ancestors_[other(side)].is_learned(operands[other(side)]);
  }

  Fork described(const Both<int>& pair) const {
    Fork fork{pair};
    if (pair[kA] == kNone || pair[kB] == kNone || step_.trace(kA).is_leaf(pair[kA]) ||
        step_.trace(kB).is_leaf(pair[kB])) {
      return fork;
    }
    fork.is_same_op = ancestors_[kA].name(pair[kA]) == ancestors_[kB].name(pair[kB]);
    if (fork.is_same_op &&
        ancestors_[kA].shared_operands(pair[kA]) == ancestors_[kB].shared_operands(pair[kB])) {
      return fork;
    }
    // If one run reaches the other's op a few ops later, the ops in between are additional.
    const Both<int> distances = {
        ancestors_[kA].ops_until_like(pair[kA], step_.trace(kB), pair[kB]),
        ancestors_[kB].ops_until_like(pair[kB], step_.trace(kA), pair[kA])};
    if (distances[kA] != distances[kB] &&
        (std::ranges::max(distances) == INT_MAX || std::ranges::min(distances) <= kNearbyOps)) {
      fork.extra = distances[kA] < distances[kB] ? kA : kB;
      fork.is_same_op = false;
    }
    return fork;
  }

  const StepPair& step_;
  const Numbering& numbering_;
  Both<Ancestors> ancestors_;
};

bool have_one_layout(const Traces& traces, const Both<View>& views) {
  const Both<Layout> layouts = {traces[kA]->layout(views[kA]), traces[kB]->layout(views[kB])};
  const bool are_in_order = layouts[kA].is_row_major() && layouts[kB].is_row_major() &&
                            layouts[kA].size() == layouts[kB].size() &&
                            layouts[kA].offset == layouts[kB].offset;
  return (are_in_order || signature_of(layouts[kA]) == signature_of(layouts[kB])) &&
         traces[kA]->values[views[kA].value].size == traces[kB]->values[views[kB].value].size;
}

std::optional<Substitution> without_op(const Trace& trace, size_t side, int op) {
  Substitution change;
  for (const int run : runs_of_call(trace, op)) {
    if (trace.operands(run).empty() || trace.results(run).empty() ||
        !have_one_layout({&trace, &trace}, {trace.operands(run)[0], trace.results(run)[0].view})) {
      return std::nullopt;
    }
    change.bypassed[side].insert(run);
  }
  return change;
}

}  // namespace

std::vector<Fork> find_forks(const StepPair& step, const OutputComparison& comparison,
                             bool after_backward) {
  const Numbering& numbering = comparison.numbering;
  const ForkSearch search(step, numbering, after_backward);
  Both<std::vector<int>> ends;
  for (const size_t side : kSides) {
    const Trace& trace = step.trace(side);
    for (const size_t index : comparison.differing) {
      const OutputPair& output = step.pairing.outputs[index];
      const int value = output.ends[side].value;
      if (!numbering.is_shared(side, value) &&
          !(output.role == OutputRole::Gradient && search.ancestors(side).is_harmless(value))) {
        ends[side].push_back(value);
      }
    }
    // A step that ended early has no outputs to start from.
    const std::optional<Stop>& stop = numbering.stop(side);
    const int last = stop ? stop->op : trace.raised ? trace.raised->op : kNone;
    if (comparison.differing.empty() && last != kNone) {
      trace.for_each_read(last, [&](int value) {
        if (search.ancestors(side).is_suspect(value, last)) {
          ends[side].push_back(value);
        }
      });
    }
  }
  if (comparison.differing.empty() && ends[kA].empty() != ends[kB].empty()) {
    const size_t side = ends[kA].empty() ? kA : kB;
    for (const Output& output : step.trace(side).outputs) {
      if (numbering.number(side, output.view.value) != kNone &&
          !numbering.is_shared(side, output.view.value)) {
        ends[side].push_back(output.view.value);
      }
    }
  }
  return search.from(ends);
}

std::optional<Substitution> substitution_for(const StepPair& step, const Fork& fork) {
  const auto [a, b] = fork.values;
  if (a == kNone || b == kNone) {
    return std::nullopt;
  }
  const Trace& first = step.trace(kA);
  const Trace& second = step.trace(kB);
  if (fork.extra) {
    const Trace& trace = step.trace(*fork.extra);
    return without_op(trace, *fork.extra, trace.producer(fork.values[*fork.extra]));
  }
  Substitution change;
  if (first.is_leaf(a) || second.is_leaf(b)) {
    const Layout whole = Layout::row_major({first.values[a].size});
    if (first.values[a].size != second.values[b].size || !first.is_leaf(a)) {
      return std::nullopt;
    }
    if (second.is_leaf(b)) {
      change.leaves.push_back({ValueRef{a, whole}, ValueRef{b, whole}});
    } else {
      change.results[b] = a;
    }
    return change;
  }
  Both<std::vector<int>> runs = {runs_of_call(first, first.producer(a)),
                                 runs_of_call(second, second.producer(b))};
  if (runs[kA].size() != runs[kB].size()) {
    runs = {std::vector{first.producer(a)}, std::vector{second.producer(b)}};
  }
  for (size_t i = 0; i < runs[kA].size(); ++i) {
    const Both<std::span<const Result>> results = {first.results(runs[kA][i]),
                                                   second.results(runs[kB][i])};
    const auto substitute = [&](size_t from, size_t to) {
      const bool fits =
          from < results[kA].size() && to < results[kB].size() &&
          have_one_layout(step.traces, {results[kA][from].view, results[kB][to].view});
      if (fits) {
        change.results[results[kB][to].view.value] = results[kA][from].view.value;
      }
      return fits;
    };
    for (size_t result = 0; fork.is_same_op && result < results[kA].size(); ++result) {
      substitute(result, result);
    }
    if (!substitute(first.result_index(a), second.result_index(b))) {
      return std::nullopt;
    }
  }
  return change;
}

}  // namespace nanhunt
