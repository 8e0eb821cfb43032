#include "diff/continuity.h"

#include "diff/sketch.h"
#include "replay/precision.h"

namespace nanhunt {
namespace {

// How far state may be from its replay, as a share of its update. Rounding can flip a ReLU or the
// sign of a small gradient, which moves single elements by a whole update. Running statistics have
// no such flips.
double share_of_update(const StepPair& step, InputRole role, int64_t elements) {
  const double share = step.has_narrow_floats ? 0.5 : 0.1;
  return role == InputRole::Buffer ? share / 2
                                   : share + 4 / std::sqrt(static_cast<double>(elements));
}

// Marks the gradients that would be 0 in exact arithmetic, and the updates made from them. The
// bound is looser than that of the numbering, since a match here only excuses a value and zeroes
// none.
std::vector<bool> made_of_rounding(const Trace& trace, const Replay& exact) {
  constexpr double kLeastShrink = 16;
  std::vector<bool> found(trace.values.size());
  for (int op = 0; op < trace.op_count(); ++op) {
    for (const Result& result : trace.results(op)) {
      const int made = result.view.value;
      found[made] =
          result.recorded && exact.counts(made) &&
          result.recorded->max_abs > kLeastShrink * exact.counts(made).value_or(Counts{}).max_abs;
      trace.for_each_read(op, [&](int value) {
        found[made] =
            found[made] || (found[value] && trace.values[value].size == trace.values[made].size);
      });
    }
  }
  return found;
}

struct TrackedState {
  size_t place;  // In the list of leaves.
  Tensor before;
  Tensor now;
  Tensor replayed{};  // Only while it is in doubt.
  double unexplained = 0;
};

Tensor reshaped(Backend& cpu, const Tensor& tensor, const Shape& shape) {
  const Tensor packed = tensor.layout.is_row_major() ? tensor : packed_copy(cpu, tensor);
  return packed.with_layout({shape, row_major_strides(shape), packed.layout.offset});
}

void follow_state(const StepPair& previous, const StepPair& step, size_t side,
                  std::span<const LeafGap> leaves, std::vector<Both<Continuity>>& found) {
  const Trace& trace = previous.trace(side);
  Backend& cpu = previous.cpu();
  std::unordered_map<std::string, const Output*> outputs;
  for (const Output& output : trace.outputs) {
    outputs[output.name] = &output;
  }

  std::unordered_map<std::string, TrackedState> tracked;
  for (size_t i = 0; i < leaves.size(); ++i) {
    const ValueRef& leaf = leaves[i].ends[side];
    const Tensor now = contents_of(step.trace(side), leaf);
    Tensor before;
    if (const auto input = trace.input_by_name.find(leaf.input->name);
        input != trace.input_by_name.end()) {
      const View& view = trace.inputs[input->second].view;
      before = contents_of(trace, {view.value, trace.layout(view)});
      before =
          before && before.size() == now.size() ? reshaped(cpu, before, now.shape()) : Tensor{};
    }
    const auto output = outputs.find("new." + leaf.input->name);
    if (output != outputs.end() && trace.layout(output->second->view).size() == now.size()) {
      tracked.emplace(output->first, TrackedState{i, before, now});
    } else if (before && leaf.role() != InputRole::Gradient) {
      found[i][side] = gap_beyond_cast(before, now) ? Continuity::Changed : Continuity::Kept;
    }
  }

  const auto replay_each = [&](const Trace& version, const auto& visit) {
    ReplayOptions options = previous.sessions[side]->replay_options();
    options.on_output = [&](const Output& output, const Tensor& tensor) {
      if (const auto entry = tracked.find(output.name); entry != tracked.end()) {
        visit(entry->second, reshaped(cpu, tensor, entry->second.now.shape()));
      }
    };
    auto replay = std::make_unique<Replay>(version, cpu, options);
    replay->run();
    return replay;
  };
  if (tracked.empty()) {
    return;
  }
  replay_each(trace, [&](TrackedState& state, const Tensor& next) {
    const Distance left = distance(next, state.now);
    state.unexplained = left.gap - info(as_real(next).dtype).epsilon * left.first;
    if (state.unexplained > 0) {
      state.unexplained -=
          share_of_update(previous, leaves[state.place].ends[side].role(), next.size()) *
          (state.before ? distance(state.before, next).gap : left.first);
    }
    const bool is_in_doubt = state.unexplained > 0;
    found[state.place][side] = is_in_doubt ? Continuity::Changed : Continuity::Kept;
    if (is_in_doubt) {
      state.replayed = packed_copy(cpu, next);
    }
  });
  std::erase_if(tracked, [](const auto& entry) { return !entry.second.replayed; });
  if (tracked.empty()) {
    return;
  }
  const Trace wide = in_float64(trace);
  const auto exact = replay_each(wide, [&](TrackedState& state, const Tensor& next) {
    state.unexplained -= error_margin(next.size()) * distance(next, state.replayed).gap;
  });
  const std::vector<bool> is_rounding = made_of_rounding(trace, *exact);
  for (const auto& [name, state] : tracked) {
    if (state.unexplained <= 0 || is_rounding[outputs.at(name)->view.value]) {
      found[state.place][side] = Continuity::Kept;
    }
  }
}

}  // namespace

std::vector<Both<Continuity>> continuity_of(const StepPair& previous, const StepPair& step,
                                            std::span<const LeafGap> leaves) {
  std::vector<Both<Continuity>> found(leaves.size());
  for (const size_t side : kSides) {
    follow_state(previous, step, side, leaves, found);
  }
  return found;
}

double error_margin(int64_t elements) {
  return 4 + 256 / std::pow(static_cast<double>(std::max<int64_t>(elements, 1)), 2);
}

Trace in_float64(const Trace& trace) {
  Trace wide = trace;
  widen(wide, DType::Float64);
  return wide;
}

}  // namespace nanhunt
