#include "diff/leaves.h"

#include <set>

#include "blame/structure.h"
#include "diff/continuity.h"
#include "diff/sketch.h"
#include "graph/chunks.h"

namespace nanhunt {
namespace {

// Rounding does not move a count, such as an optimizer's of its steps.
bool is_count(const Both<Tensor>& contents) {
  return std::ranges::all_of(contents, [](const Tensor& each) {
    return !is_inexact(each.dtype) || (each.size() == 1 && each.at(0) == std::round(each.at(0)));
  });
}

// The slices through which the body reads an input; or all of it, if it reads it in another way.
std::vector<Layout> parts_read(const Body* body, int slot, const Shape& shape) {
  std::vector<Layout> parts;
  if (body == nullptr || std::ranges::count(body->outputs(), slot) > 0) {
    return {Layout::row_major(shape)};
  }
  for (const Node& node : body->nodes()) {
    if (std::ranges::count(node.args, slot) > 0) {
      parts.push_back(node.primitive == Primitive::View
                          ? Layout{node.shape, node.strides, node.offset}
                          : Layout::row_major(shape));
    }
  }
  return parts;
}

std::vector<bool> positions_read(const Trace& trace, int leaf) {
  std::vector<bool> is_read(trace.values[leaf].size);
  std::set<std::tuple<int, size_t, int, int64_t>> seen;
  for (int op = 0; op < trace.op_count(); ++op) {
    for (size_t i = 0; i < trace.operands(op).size(); ++i) {
      const View& view = trace.operands(op)[i];
      if (view.value != leaf ||
          !seen.emplace(trace.ops[op].body, i, view.view_type, view.offset).second) {
        continue;
      }
      const Layout layout = trace.layout(view);
      for (const Layout& part : parts_read(trace.body(op), static_cast<int>(i), layout.shape)) {
        const std::optional<Layout> direct = layout.compose(part);
        for_each_position(without_repeats(direct.value_or(part)), [&](int64_t position) {
          is_read[direct ? position : layout.locate(position)] = true;
        });
      }
    }
  }
  return is_read;
}

class LeafComparison {
 public:
  LeafComparison(StepPair& step, const EarlierSteps& earlier_steps)
      : step_(step), earlier_steps_(earlier_steps) {}

  LeafGaps run() {
    std::vector<LeafGap> gaps;
    for (const Both<ValueRef>& pair : step_.pairing.leaves) {
      if (std::optional<LeafGap> gap = gap_of(pair)) {
        gaps.push_back(std::move(*gap));
      } else {
        step_.shared_leaves.push_back(pair);
      }
    }
    measure_drift(gaps);
    for (LeafGap& gap : gaps) {
      classify_gap(std::move(gap));
    }
    check_continuity();
    for (const size_t side : kSides) {
      for (const ValueRef& leaf : step_.pairing.unpaired[side]) {
        if (counts_alone(side, leaf)) {
          found_.inputs.emplace_back().ends[side] = leaf;
        }
      }
    }
    for (auto* list : {&found_.inputs, &found_.draws, &found_.after_unseen_steps}) {
      std::ranges::stable_sort(*list, {}, [&](const LeafGap& gap) {
        const size_t side = gap.ends[kA].value == kNone ? kB : kA;
        return static_cast<unsigned>(step_.first_reader[side][gap.ends[side].value]);
      });
    }
    return found_;
  }

 private:
  Both<Tensor> contents(const Both<ValueRef>& pair) const {
    return {contents_of(step_.trace(kA), pair[kA]), contents_of(step_.trace(kB), pair[kB])};
  }

  bool matters(const Both<ValueRef>& pair) const {
    return step_.matters[kA][pair[kA].value] || step_.matters[kB][pair[kB].value];
  }

  // A recorder stores 0 for elements that its step does not read. This fills them from the other
  // run.
  Both<Tensor> completed(const Both<ValueRef>& pair) {
    Both<Tensor> both = contents(pair);
    const Both<Tensor> given = both;
    for (const size_t side : kSides) {
      const std::vector<bool> is_read = positions_read(step_.trace(side), pair[side].value);
      Tensor whole;
      int64_t next = 0;
      for_each_position(pair[side].layout, [&](int64_t position) {
        const int64_t at = next++;
        if (!is_read[position] && given[side].at(at) == 0) {
          whole = whole ? whole
                        : packed_copy(step_.cpu(), step_.buffer_of_leaf(side, pair[side].value));
          whole.set(position, given[other(side)].complex_at(at));
        }
      });
      both[side] = whole ? whole.with_layout(pair[side].layout) : both[side];
      if (whole && side == kA) {
        step_.completed_leaves[pair[kA].value] = whole;
      }
    }
    return both;
  }

  std::optional<LeafGap> gap_of(const Both<ValueRef>& pair) {
    const InputRole role = pair[kA].role();
    const bool has_same_bits =
        pair[kA].layout == pair[kB].layout && content_hash(step_.trace(kA), pair[kA].value) ==
                                                  content_hash(step_.trace(kB), pair[kB].value);
    const bool is_kept = is_state(role) && role != InputRole::Gradient;
    Both<Tensor> both = contents(pair);
    if (has_same_bits || !(is_kept || matters(pair))) {
      return std::nullopt;
    }
    if (!both[kA] || !both[kB]) {
      found_.have_same_bits = false;
      return std::nullopt;
    }
    if (!is_state(role)) {
      both = completed(pair);
    }
    const Distance apart = distance(both[kA], both[kB]);
    if (!apart.widest) {
      return std::nullopt;
    }
    found_.have_same_bits = false;
    return is_count(both) || gap_beyond_cast(both[kA], both[kB])
               ? std::optional(LeafGap{pair, apart})
               : std::nullopt;
  }

  void measure_drift(const std::vector<LeafGap>& gaps) {
    Distance all;
    for (const LeafGap& gap : gaps) {
      if (gap.ends[kA].role() == InputRole::Parameter) {
        all.gap = std::hypot(all.gap, gap.distance.gap);
        all.first = std::hypot(all.first, gap.distance.first);
        all.second = std::hypot(all.second, gap.distance.second);
      }
    }
    step_.drift = all.relative();
  }

  bool comes_from_peers(const ValueRef& leaf) const {
    const int reader = step_.first_reader[kA][leaf.value];
    return leaf.role() == InputRole::Constant && reader != kNone &&
           step_.trace(kA).summary.collective_at(reader) != nullptr;
  }

  // Recorders store which of equal elements a sort took, and the signs of eigenvectors.
  bool is_choice_of_kernel(const ValueRef& leaf) const {
    const Trace& trace = step_.trace(kA);
    const int reader = step_.first_reader[kA][leaf.value];
    if (leaf.role() < InputRole::Random || reader == kNone || trace.operands(reader).empty() ||
        trace.operands(reader).front().value == leaf.value) {
      return false;
    }
    return has_node(trace.body(reader), [](const Node& node) {
      using enum Primitive;
      return node.primitive == Argsort || node.primitive == Eigh || node.primitive == Svd;
    });
  }

  // Whether an earlier step made the tensor, as it does the hidden state of a recurrent net.
  bool is_carried_over(const LeafGap& gap) {
    const Both<Tensor> both = contents(gap.ends);
    if (!earlier_steps_.has_rounding || is_count(both)) {
      return false;
    }
    if (earlier_steps_.previous != nullptr && std::ranges::all_of(kSides, [&](size_t side) {
          return earlier_magnitudes(side).contains(count_bad(both[side]).max_abs);
        })) {
      return true;
    }
    constexpr double kMostDrift = 0.3;
    return (earlier_steps_.previous == nullptr || gap.ends[kA].role() != InputRole::Batch) &&
           both[kA].size() > 1 &&
           gap.distance.relative() <= std::min(step_.kernel_tolerance(), kMostDrift);
  }

  // Round ones, like the 1 of a mask, would be there by chance.
  const std::set<double>& earlier_magnitudes(size_t side) {
    if (magnitudes_[side].empty()) {
      for (const Result& result : earlier_steps_.previous->trace(side).all_results) {
        const double size = result.recorded.value_or(Counts{}).max_abs;
        if (size != std::round(size)) {
          magnitudes_[side].insert(size);
        }
      }
    }
    return magnitudes_[side];
  }

  void classify_gap(LeafGap gap) {
    const InputRole role = gap.ends[kA].role();
    if (is_choice_of_kernel(gap.ends[kA])) {
      step_.shared_leaves.push_back(gap.ends);
      return;
    }
    const bool is_from_peers = comes_from_peers(gap.ends[kA]);
    const bool is_rounding = role != InputRole::Random && !is_state(role) && is_carried_over(gap);
    if (role == InputRole::Constant && !is_from_peers && !is_rounding) {
      return;
    }
    step_.shared_leaves.push_back(gap.ends);
    if (is_from_peers) {
      if (gap.distance.relative() > step_.kernel_tolerance()) {
        found_.from_peers.push_back(std::move(gap));
      }
    } else if (role == InputRole::Random) {
      found_.draws.push_back(std::move(gap));
    } else if (is_state(role) && !is_count(contents(gap.ends)) &&
               (step_.trace(kA).summary.step > 0 || earlier_steps_.is_seen) &&
               std::isfinite(gap.distance.relative())) {
      (earlier_steps_.previous == nullptr ? found_.after_unseen_steps : moved_state_)
          .push_back(std::move(gap));
    } else if (!is_rounding) {
      found_.inputs.push_back(std::move(gap));
    }
  }

  // The previous step differed by rounding at most, so state that it left unchanged does too.
  void check_continuity() {
    if (moved_state_.empty()) {
      return;
    }
    const std::vector<Both<Continuity>> all =
        continuity_of(*earlier_steps_.previous, step_, moved_state_);
    for (size_t i = 0; i < all.size(); ++i) {
      LeafGap& gap = moved_state_[i];
      gap.was_changed = {all[i][kA] == Continuity::Changed, all[i][kB] == Continuity::Changed};
      // Both programs may change it between steps, as by clamping it or averaging it.
      const bool is_changed_alike = gap.was_changed[kA] && gap.was_changed[kB] &&
                                    earlier_steps_.has_rounding &&
                                    gap.distance.relative() <= step_.kernel_tolerance();
      if (std::ranges::count(all[i], Continuity::Unknown) > 0) {
        found_.after_unseen_steps.push_back(std::move(gap));
      } else if (!is_changed_alike &&
                 (gap.was_changed[kA] || gap.was_changed[kB] || !earlier_steps_.has_rounding)) {
        found_.inputs.push_back(std::move(gap));
      }
    }
  }

  // Scalars such as a loss scale, zeros, and buffers that stay as they are count only by what they
  // do to the outputs.
  bool counts_alone(size_t side, const ValueRef& leaf) const {
    const Trace& trace = step_.trace(side);
    const InputRole role = leaf.role();
    if (role == InputRole::Parameter || !is_state(role) || leaf.layout.size() == 1) {
      return role == InputRole::Parameter;
    }
    const Tensor own = contents_of(trace, leaf);
    if (own && !any_value(own, [](double value) { return value != 0; })) {
      return false;
    }
    if (role == InputRole::Buffer) {
      return std::ranges::any_of(trace.outputs, [&](const Output& output) {
        return output.view.value != leaf.value && trace.earlier_version(output) == leaf.input;
      });
    }
    return role == InputRole::Optimizer || step_.matters[side][leaf.value];
  }

  StepPair& step_;
  const EarlierSteps& earlier_steps_;
  LeafGaps found_;
  std::vector<LeafGap> moved_state_;
  Both<std::set<double>> magnitudes_;
};

}  // namespace

LeafGaps compare_leaves(StepPair& step, const EarlierSteps& earlier_steps) {
  return LeafComparison(step, earlier_steps).run();
}

}  // namespace nanhunt
