#include "diff/parting.h"

#include <climits>
#include <numeric>

#include "finding/wording.h"
#include "replay/edits.h"

namespace nanhunt {
namespace {

// Weights and masks have many readers.
constexpr size_t kMostPerOperand = 8;
constexpr size_t kMostPartings = 3;
constexpr int kNearbyOps = 3;

// One step's values, by what the other step makes of them.
class Cone {
 public:
  Cone(const StepPair& step, const Numbering& numbering, size_t side, bool after_backward)
      : trace_(step.trace(side)),
        numbering_(numbering),
        side_(side),
        depth_(trace_.values.size()),
        is_learned_(trace_.values.size()),
        is_harmless_(trace_.values.size()) {
    for (const Both<Endpoint>& pair : step.shared_leaves) {
      const InputRole role = pair[side].role();
      if (role == InputRole::Parameter || role == InputRole::Optimizer) {
        is_learned_[pair[side].value] = true;
      }
    }
    for (int op = 0; op < trace_.op_count(); ++op) {
      for (const Result& result : trace_.results(op)) {
        const int made = result.view.value;
        trace_.for_each_read(op, [&](int value) {
          depth_[made] = std::max(depth_[made], depth_[value] + 1);
          is_learned_[made] = is_learned_[made] || is_learned_[value];
        });
      }
    }
    for (int op = trace_.op_count() - 1; op >= 0; --op) {
      mark_harmless(op);
    }
    for (const Result& result : trace_.all_results) {
      if (after_backward &&
          trace_.site(trace_.producer(result.view.value)).phase == Phase::Backward) {
        is_harmless_[result.view.value] = true;
      }
    }
  }

  int depth(int value) const { return depth_[value]; }
  bool is_harmless(int value) const { return is_harmless_[value]; }
  // Within one pass, a value may lead to a shared one and still be wrong, as a mean hides an order.
  bool is_open(int value, int reader) const {
    value = source(value);
    const bool is_same_pass =
        is_learned_[value] && !trace_.is_leaf(value) &&
        trace_.site(trace_.producer(value)).phase == trace_.site(reader).phase;
    return !numbering_.is_shared(side_, value) && (!is_harmless_[value] || is_same_pass);
  }

  // The value of which this one is a copy in another layout, or else itself.
  int source(int value) const {
    while (is_copy(value) && !numbering_.is_shared(side_, value) && !is_harmless_[value]) {
      value = trace_.operands(trace_.producer(value))[0].value;
    }
    return value;
  }

  bool is_copy(int value) const {
    const int op = trace_.producer(value);
    return op != kNone && trace_.body(op) != nullptr && trace_.body(op)->nodes().empty() &&
           trace_.operands(op).size() == 1 && trace_.result_of(value).base == kNone;
  }

  // The value of which this one is a copy or a cast.
  int original(int value) const {
    while (!trace_.is_leaf(value)) {
      const std::span<const View> operands = trace_.operands(trace_.producer(value));
      const auto same = std::ranges::find_if(operands, [&](const View& view) {
        return numbering_.number(side_, view.value) == numbering_.number(side_, value);
      });
      if (same == operands.end()) {
        break;
      }
      value = same->value;
    }
    return value;
  }

  // The open values that lead to `from`, and have no open operand. Tables and masks are often made
  // in another way to the same end, so with `only_learned` they do not count.
  std::vector<int> roots(std::vector<int> from, bool only_learned) const {
    only_learned =
        only_learned && std::ranges::any_of(from, [&](int value) { return is_learned_[value]; });
    std::vector<int> found;
    std::unordered_set<int> seen;
    while (!from.empty()) {
      const int value = original(from.back());
      from.pop_back();
      if (!seen.insert(trace_.is_leaf(value) ? -1 - value : trace_.producer(value)).second) {
        continue;
      }
      const size_t before = from.size();
      if (!trace_.is_leaf(value)) {
        trace_.for_each_read(trace_.producer(value), [&](int operand) {
          if (is_open(operand, trace_.producer(value)) && (!only_learned || is_learned_[operand])) {
            from.push_back(source(operand));
          }
        });
      }
      if (from.size() == before) {
        found.push_back(value);
      }
    }
    std::ranges::sort(found);
    return found;
  }

  // The groups of the shared values that its op reads.
  std::vector<int> shared_operands(int value) const {
    std::vector<int> groups;
    if (!trace_.is_leaf(value)) {
      trace_.for_each_read(trace_.producer(value), [&](int operand) {
        if (numbering_.is_shared(side_, source(operand))) {
          groups.push_back(numbering_.group(side_, source(operand)));
        }
      });
    }
    std::ranges::sort(groups);
    groups.erase(std::ranges::unique(groups).begin(), groups.end());
    return groups;
  }

  bool is_learned(int value) const { return is_learned_[value]; }

  std::string name(int value) const {
    return trace_.is_leaf(value) ? "" : trace_.site(trace_.producer(value)).name;
  }

  // How far on an op like that one of the other step depends on the value; INT_MAX if none does.
  int ops_until_like(int value, const Trace& other_trace, int other_value) const {
    const Site& wanted = other_trace.site(other_trace.producer(other_value));
    std::vector<bool> follows(trace_.values.size());
    follows[value] = true;
    for (int op = trace_.producer(value) + 1; op < trace_.op_count(); ++op) {
      bool is_reached = false;
      trace_.for_each_read(op, [&](int operand) { is_reached = is_reached || follows[operand]; });
      const Site& site = trace_.site(op);
      for (const Result& result : trace_.results(op)) {
        follows[result.view.value] = is_reached;
        if (is_reached && site.name == wanted.name && site.phase == wanted.phase &&
            (site.scope.ends_with(wanted.scope) || wanted.scope.ends_with(site.scope)) &&
            trace_.values[result.view.value].size == other_trace.values[other_value].size) {
          return op - trace_.producer(value);
        }
      }
    }
    return INT_MAX;
  }

 private:
  // A value that the other step lacks is only another way there, if a shared one is made of it.
  void mark_harmless(int op) {
    const std::span<const Result> results = trace_.results(op);
    const auto size_of = [&](const Result& result) {
      return trace_.values[result.view.value].size;
    };
    if (results.empty()) {
      return;
    }
    const int chief = std::ranges::max_element(results, {}, size_of)->view.value;
    const bool passes_on = std::ranges::any_of(trace_.operands(op), [&](const View& view) {
      return numbering_.number(side_, view.value) == numbering_.number(side_, chief);
    });
    if (!is_harmless_[chief] && (passes_on || !numbering_.is_shared(side_, chief) ||
                                 numbering_.says_little(side_, chief))) {
      return;
    }
    // What it saves for its gradient is its own affair.
    for (const Result& result : results) {
      if (size_of(result) < trace_.values[chief].size) {
        is_harmless_[result.view.value] = !numbering_.is_shared(side_, result.view.value);
      }
      if (result.base != kNone) {
        is_harmless_[result.base] = !numbering_.is_shared(side_, result.base);
      }
    }
    for (const View& operand : trace_.operands(op)) {
      if (trace_.layout(operand).size() >= trace_.values[operand.value].size) {
        is_harmless_[operand.value] = !numbering_.is_shared(side_, operand.value);
      }
    }
  }

  const Trace& trace_;
  const Numbering& numbering_;
  size_t side_;
  std::vector<int> depth_;
  std::vector<bool> is_learned_;  // It follows from a parameter or an optimizer's state.
  std::vector<bool> is_harmless_;
};

class PartingSearch {
 public:
  PartingSearch(const StepPair& step, const Numbering& numbering, bool after_backward)
      : step_(step),
        numbering_(numbering),
        cones_{Cone(step, numbering, kA, after_backward),
               Cone(step, numbering, kB, after_backward)} {}

  const Cone& cone(size_t side) const { return cones_[side]; }

  std::vector<Parting> from(const Both<std::vector<int>>& ends) const {
    std::vector<Parting> found;
    for (const Both<int>& pair :
         pair_roots({cones_[kA].roots(ends[kA], true), cones_[kB].roots(ends[kB], true)})) {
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
      for (const int group : cones_[kB].shared_operands(root)) {
        if (readers[group].size() < kMostPerOperand) {
          readers[group].push_back(root);
        }
      }
    }
    std::vector<std::tuple<int, int, Both<int>>> ranked;
    for (const int root : roots[kA]) {
      const std::vector<int> operands = cones_[kA].shared_operands(root);
      for (const int group : operands) {
        for (const int twin : readers[group]) {
          const int rank = cones_[kB].shared_operands(twin) != operands     ? 2
                           : cones_[kA].name(root) != cones_[kB].name(twin) ? 1
                                                                            : 0;
          ranked.emplace_back(rank, rank == 0 ? 0 : -cones_[kA].depth(root), Both<int>{root, twin});
        }
      }
    }
    ranked.emplace_back(3, 0, Both<int>{deepest(kA, roots[kA]), deepest(kB, roots[kB])});
    std::ranges::sort(ranked);

    std::vector<Both<int>> pairs;
    for (const auto& [rank, depth, pair] : ranked) {
      const auto is_like = [&](const Both<int>& known) {
        const Trace& trace = step_.trace(kA);
        return known[kA] == pair[kA] ||
               (pair[kA] != kNone && !trace.is_leaf(known[kA]) && !trace.is_leaf(pair[kA]) &&
                trace.same_call(trace.producer(known[kA]), trace.producer(pair[kA])));
      };
      if (pairs.size() < kMostPartings && pair != Both<int>{kNone, kNone} &&
          std::ranges::none_of(pairs, is_like)) {
        pairs.push_back(pair);
      }
    }
    return pairs;
  }

  int deepest(size_t side, const std::vector<int>& values) const {
    return values.empty()
               ? kNone
               : std::ranges::max(values, {}, [&](int value) { return cones_[side].depth(value); });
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
           cones_[kA].name(pair[kA]) == cones_[kB].name(pair[kB]);
  }

  // Where the two ops are alike, the difference lies in a table, a mask or a batch that they read.
  Both<int> descended(Both<int> pair) const {
    while (has_same_body(pair)) {
      const std::optional<Both<int>> operands = unlike_operands(pair);
      if (!operands ||
          (cones_[kA].is_learned((*operands)[kA]) && cones_[kA].is_harmless((*operands)[kA]))) {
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
      const std::string name = cones_[kA].name((*operands)[kA]);
      const bool are_alike = !name.empty() && name == cones_[kB].name((*operands)[kB]) &&
                             is_shared[kA] != is_shared[kB];
      if ((is_shared[kA] || is_shared[kB]) && !are_alike) {
        for (const size_t side : kSides) {
          const int operand = (*operands)[side];
          if (!is_shared[side]) {
            pair[side] = deepest(side, cones_[side].roots({operand}, false));
          } else if (is_shared[other(side)] && cones_[side].is_copy(operand)) {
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
      const Both<int> operands = {cones_[kA].original(views[kA][i].value),
                                  cones_[kB].original(views[kB][i].value)};
      // Equal elements in another order are only alike if the views make up for it.
      const bool is_reordered =
          numbering_.number(kA, operands[kA]) != numbering_.number(kB, operands[kB]) &&
          signature_of(step_.trace(kA).layout(views[kA][i])) ==
              signature_of(step_.trace(kB).layout(views[kB][i]));
      if (is_reordered ||
          numbering_.group(kA, operands[kA]) != numbering_.group(kB, operands[kB])) {
        if (!cones_[kA].is_harmless(operands[kA]) && !cones_[kB].is_harmless(operands[kB])) {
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
           !cones_[other(side)].is_learned(operands[other(side)]);
  }

  Parting described(const Both<int>& pair) const {
    Parting parting{pair};
    if (pair[kA] == kNone || pair[kB] == kNone || step_.trace(kA).is_leaf(pair[kA]) ||
        step_.trace(kB).is_leaf(pair[kB])) {
      return parting;
    }
    parting.is_same_op = cones_[kA].name(pair[kA]) == cones_[kB].name(pair[kB]);
    if (parting.is_same_op &&
        cones_[kA].shared_operands(pair[kA]) == cones_[kB].shared_operands(pair[kB])) {
      return parting;
    }
    // The run that comes to the other's op a little later has something more before it.
    const Both<int> ways = {cones_[kA].ops_until_like(pair[kA], step_.trace(kB), pair[kB]),
                            cones_[kB].ops_until_like(pair[kB], step_.trace(kA), pair[kA])};
    if (ways[kA] != ways[kB] &&
        (std::ranges::max(ways) == INT_MAX || std::ranges::min(ways) <= kNearbyOps)) {
      parting.extra = ways[kA] < ways[kB] ? kA : kB;
      parting.is_same_op = false;
    }
    return parting;
  }

  const StepPair& step_;
  const Numbering& numbering_;
  Both<Cone> cones_;
};

bool have_one_layout(const Traces& traces, const Both<View>& views) {
  const Both<Layout> layouts = {traces[kA]->layout(views[kA]), traces[kB]->layout(views[kB])};
 const bool are_in_order = layouts[kA].is_row_major() && layouts[kB].is_row_major() && layouts[kA].size() == layouts[kB].size() && layouts[kA].offset == layouts[kB].offset;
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

std::vector<Parting> find_partings(const StepPair& step, const OutputComparison& comparison,
                                   bool after_backward) {
  const Numbering& numbering = comparison.numbering;
  const PartingSearch search(step, numbering, after_backward);
  Both<std::vector<int>> ends;
  for (const size_t side : kSides) {
    const Trace& trace = step.trace(side);
    for (const size_t index : comparison.differing) {
      const OutputPair& output = step.pairing.outputs[index];
      const int value = output.ends[side].value;
      if (!numbering.is_shared(side, value) &&
          !(output.role == OutputRole::Gradient && search.cone(side).is_harmless(value))) {
        ends[side].push_back(value);
      }
    }
    // A step that ended early has no outputs to start from.
    const std::optional<Stop>& stop = numbering.stop(side);
    const int last = stop ? stop->op : trace.raised ? trace.raised->op : kNone;
    if (comparison.differing.empty() && last != kNone) {
      trace.for_each_read(last, [&](int value) {
        if (search.cone(side).is_open(value, last)) {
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

std::optional<Substitution> substitution_for(const StepPair& step, const Parting& parting) {
  const auto [a, b] = parting.values;
  if (a == kNone || b == kNone) {
    return std::nullopt;
  }
  const Trace& first = step.trace(kA);
  const Trace& second = step.trace(kB);
  if (parting.extra) {
    const Trace& trace = step.trace(*parting.extra);
    return without_op(trace, *parting.extra, trace.producer(parting.values[*parting.extra]));
  }
  Substitution change;
  if (first.is_leaf(a) || second.is_leaf(b)) {
    const Layout whole = Layout::row_major({first.values[a].size});
    if (first.values[a].size != second.values[b].size || !first.is_leaf(a)) {
      return std::nullopt;
    }
    if (second.is_leaf(b)) {
      change.leaves.push_back({Endpoint{a, whole}, Endpoint{b, whole}});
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
    for (size_t result = 0; parting.is_same_op && result < results[kA].size(); ++result) {
      substitute(result, result);
    }
    if (!substitute(first.result_index(a), second.result_index(b))) {
      return std::nullopt;
    }
  }
  return change;
}

}  // namespace nanhunt
