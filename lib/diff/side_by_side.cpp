#include "diff/side_by_side.h"

#include "compare/rounding.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr size_t kMostRows = 2000;
constexpr int64_t kRowsAroundMark = 20;

// B's op for each of A's: the one with its value, or else with its name, size and position among
// such ops.
std::vector<int> partners_of(const StepPair& step, const Numbering& numbering,
                             const Both<int>& marked) {
  const Trace& first = step.trace(kA);
  const Trace& second = step.trace(kB);
  std::vector<int> partners(first.op_count(), kNone);
  std::vector<bool> is_taken(second.op_count());
  const auto join = [&](int op, int partner) {
    if (op != kNone && partner != kNone && partners[op] == kNone && !is_taken[partner]) {
      partners[op] = partner;
      is_taken[partner] = true;
    }
  };
  join(marked[kA], marked[kB]);
  std::map<std::tuple<std::string, Phase, int64_t>, Both<std::vector<int>>> alike;
  for (const size_t side : kSides) {
    const Trace& trace = step.trace(side);
    for (int op = 0; op < trace.op_count(); ++op) {
      if (trace.results(op).empty()) {
        continue;
      }
      const int value = largest_result(trace, op);
      if (side == kA && numbering.counterpart(kA, value, kA) == value) {
        const int partner = numbering.counterpart(kA, value, kB);
        join(op, partner == kNone ? kNone : second.producer(partner));
      }
      if (side == kA ? partners[op] == kNone : !is_taken[op]) {
        alike[{trace.site(op).name, trace.site(op).phase, trace.values[value].size}][side]
            .push_back(op);
      }
    }
  }
  for (const auto& [key, ops] : alike) {
    for (size_t i = 0; i < ops[kA].size() && ops[kA].size() == ops[kB].size(); ++i) {
      join(ops[kA][i], ops[kB][i]);
    }
  }
  return partners;
}

// In A's order. An op that only B has stands before the next that it shares.
std::vector<Both<int>> rows_of(const StepPair& step, const std::vector<int>& partners) {
  const std::unordered_set<int> paired(partners.begin(), partners.end());
  std::vector<Both<int>> rows;
  int next = 0;
  const auto add_lone_ops = [&](int end) {
    for (; next < end; ++next) {
      if (!paired.contains(next) && !step.trace(kB).results(next).empty()) {
        rows.push_back({kNone, next});
      }
    }
  };
  for (int op = 0; op < std::ssize(partners); ++op) {
    add_lone_ops(partners[op]);
    if (!step.trace(kA).results(op).empty()) {
      rows.push_back({op, partners[op]});
    }
  }
  add_lone_ops(step.trace(kB).op_count());
  return rows;
}

// Some elements from all over the tensor, or all of a small one.
Tensor sample_of(const Tensor& tensor) {
  constexpr int64_t kMostElements = 1021;  // A prime, so that it lines up with no axis.
  const int64_t count = std::min(tensor.size(), kMostElements);
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = tensor.at(i * tensor.size() / count);
  }
  return Tensor::from_values(DType::Float64, {count}, values);
}

void measure_errors(const StepPair& step, const std::vector<Both<int>>& rows,
                    std::vector<AlignedOps>& aligned) {
  std::vector<Both<Tensor>> samples(rows.size());
  for (const size_t side : kSides) {
    std::unordered_map<int, size_t> row_of;
    for (size_t row = 0; row < rows.size(); ++row) {
      if (std::ranges::all_of(kSides, [&](size_t each) {
            return rows[row][each] != kNone && !step.trace(each).results(rows[row][each]).empty();
          })) {
        row_of[rows[row][side]] = row;
      }
    }
    std::optional<Replay> replay;
    ReplayOptions options = step.sessions[side]->replay_options();
    options.on_op = [&](int op) {
      if (const auto found = row_of.find(op); found != row_of.end()) {
        Both<View> views;
        for (const size_t each : kSides) {
          views[each] = step.trace(each)
                            .result_of(largest_result(step.trace(each), rows[found->second][each]))
                            .view;
        }
        if (step.trace(kA).values[views[kA].value].size !=
            step.trace(kB).values[views[kB].value].size) {
          return;
        }
        const bool has_one_shape =
            step.trace(kA).type(views[kA]).shape == step.trace(kB).type(views[kB]).shape;
        samples[found->second][side] = sample_of(has_one_shape ? replay->read(views[side])
                                                               : replay->buffer(views[side].value));
      }
    };
    replay.emplace(step.trace(side), step.cpu(), options).run();
  }
  for (size_t row = 0; row < rows.size(); ++row) {
    const auto& [first, second] = samples[row];
    if (first && second && first.size() == second.size()) {
      aligned[row].error = distance(first, second).relative();
    }
  }
}

}  // namespace

std::vector<AlignedOps> side_by_side(const StepPair& step, const Numbering& numbering,
                                     const Both<int>& marked) {
  const std::vector<Both<int>> all = rows_of(step, partners_of(step, numbering, marked));
  const size_t side = marked[kA] == kNone ? kB : kA;
  const auto is_marked = [&](const Both<int>& row) {
    return marked[side] != kNone && row[side] == marked[side];
  };
  const int64_t mark = std::ranges::find_if(all, is_marked) - all.begin();
  std::vector<Both<int>> rows;
  std::vector<AlignedOps> aligned;
  for (size_t row = 0; row < all.size(); ++row) {
    if (row % (all.size() / kMostRows + 1) == 0 ||
        std::abs(static_cast<int64_t>(row) - mark) <= kRowsAroundMark) {
      rows.push_back(all[row]);
      aligned.emplace_back().is_first_difference = is_marked(all[row]);
      for (const size_t each : kSides) {
        if (all[row][each] != kNone) {
          aligned.back().ops[each] = summarize(step.trace(each), all[row][each]);
        }
      }
    }
  }
  measure_errors(step, rows, aligned);
  return aligned;
}

}  // namespace nanhunt
