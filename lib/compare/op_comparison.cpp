#include "compare/op_comparison.h"

#include <array>

#include "compare/rounding.h"
#include "cpu/cpu_backend.h"
#include "finding/wording.h"
#include "kernels/run_in_blocks.h"
#include "replay/body_values.h"

namespace nanhunt {
namespace {

// nanhunt's kernels give the same bits every time, so a device that does not is faulty.
constexpr int kRepeats = 3;

struct Attempt {
  std::vector<Tensor> results;
  std::optional<std::string> error;
};

// Two attempts that are visibly apart, in words.
struct Mismatch {
  bool in_class;
  std::string place;
  std::string first;
  std::string second;
};

std::string element_text(const Gap& gap, const Shape& shape) {
  return shape.empty() ? "" : " at " + to_string(unravel(gap.position, shape));
}

class OpOnTwoDevices {
 public:
  OpOnTwoDevices(Replay& replay, int op, Backend& second, Backend& cpu)
      : replay_(replay),
        trace_(replay.trace()),
        op_(op),
        body_(*replay.body(op)),
        operands_(replay.operands(op)),
        devices_{&replay.backend(), &second},
        cpu_(cpu) {}

  std::optional<Difference> find_difference() {
    const std::array<Attempt, 2> attempts = {replayed(), attempt(*devices_[1])};
    const std::optional<Mismatch> mismatch = compare(attempts[0], attempts[1]);
    if (!mismatch) {
      return std::nullopt;
    }
    Difference difference;
    difference.op = summarize(trace_, op_);
    difference.in_class = mismatch->in_class;
    difference.message = cat(devices_[0]->name(), " gives ", mismatch->first, mismatch->place,
                             " and ", devices_[1]->name(), " gives ", mismatch->second, "; ");
    // Most values that differ do so by rounding, and are not worth many repeats.
    const bool wrong_node = blame_a_node(difference);
    const int repeats = wrong_node || mismatch->in_class ? kRepeats : 1;
    if (blame_hardware(attempts, repeats, difference) || wrong_node) {
      difference.message += explanation_;
      return difference;
    }
    difference.message += "each step of the op is right on both, so rounding decides";
    return mismatch->in_class ? std::optional(difference) : std::nullopt;
  }

 private:
  Attempt attempt(Backend& backend) const {
    Attempt attempt;
    const std::span<const Result> results = trace_.results(op_);
    for (size_t i = 0; i < results.size(); ++i) {
      const View& view = results[i].view;
      const DType dtype = body_.type(body_.outputs()[i]).dtype;
      attempt.results.push_back(
          Tensor::zeros(dtype, {trace_.values[view.value].size}).with_layout(trace_.layout(view)));
    }
    try {
      run_in_blocks(backend, body_, operands_, attempt.results);
    } catch (const KernelFault& fault) {
      attempt.error = fault.what();
    }
    return attempt;
  }

  // What the replay itself got, since a transient fault would not show in a new attempt.
  Attempt replayed() const {
    Attempt own;
    for (const Result& result : trace_.results(op_)) {
      if (replay_.is_pinned(result.view.value) || !replay_.counts(result.view.value)) {
        return attempt(*devices_[0]);
      }
      own.results.push_back(replay_.read(result.view));
    }
    return own.results.empty() ? attempt(*devices_[0]) : own;
  }

  std::optional<Mismatch> compare(const Attempt& first, const Attempt& second) const {
    const auto outcome = [](const Attempt& attempt) {
      return attempt.error ? "an error (" + *attempt.error + ")" : "no error";
    };
    if (first.error.has_value() != second.error.has_value()) {
      return Mismatch{true, "", outcome(first), outcome(second)};
    }
    std::optional<Mismatch> found;
    for (size_t i = 0; i < first.results.size() && !first.error; ++i) {
      const std::optional<Gap> gap = visible_gap(body_, first.results[i], second.results[i]);
      if (gap && (!found || (gap->in_class() && !found->in_class))) {
        found = {gap->in_class(), element_text(*gap, first.results[i].shape()), number(gap->first),
                 number(gap->second)};
      }
    }
    return found;
  }

  bool blame_hardware(const std::array<Attempt, 2>& attempts, int repeats, Difference& difference) {
    for (size_t side = 0; side < 2; ++side) {
      for (int repeat = 0; repeat < repeats; ++repeat) {
        if (const auto change = compare(attempts[side], attempt(*devices_[side]))) {
          difference.reason = MismatchKind::Hardware;
          difference.suspect = devices_[side]->name();
          explanation_ =
              cat("from the same operands ", difference.suspect, " gave ", change->first,
                  change->place, " and then ", change->second, ", so suspect its hardware");
          return true;
        }
      }
    }
    return false;
  }

  // Each node gets the same arguments on both devices, for which its rounding has a known bound.
  bool blame_a_node(Difference& difference) {
    BodyValues values(replay_, op_);
    try {
      return values.in_any_block([&] { return blame_a_node_in(values, difference); });
    } catch (const Unavailable&) {
      return false;
    } catch (const KernelFault&) {
      return false;
    }
  }

  bool blame_a_node_in(BodyValues& values, Difference& difference) {
    const Body& body = values.body();
    for (int slot = body.input_count(); slot < body.slot_count(); ++slot) {
      const Node& node = body.node(slot);
      // In a block, a constant may only stand in for a value.
      if (node.primitive != body_.node(slot).primitive) {
        continue;
      }
      std::vector<Tensor> args;
      args.reserve(node.args.size());
      for (const int arg : node.args) {
        args.push_back(values.at(arg));
      }
      const Tensor& first = values.at(slot);
      const Tensor second = devices_[1]->evaluate(body, slot, args);
      if (const std::optional<Gap> gap = gap_beyond_rounding(cpu_, node, args, first, second)) {
        blame_kernel(node, *gap, evaluate_in_float64(cpu_, node, args).at(gap->position),
                     difference);
        return true;
      }
    }
    return false;
  }

  void blame_kernel(const Node& node, const Gap& gap, double exact, Difference& difference) {
    const auto error = [&](double value) {
      if (classify(value) != classify(exact)) {
        return HUGE_VAL;
      }
      return std::isfinite(exact) ? std::fabs(value - exact) : 0.0;
    };
    difference.reason = MismatchKind::Kernel;
    explanation_ = cat("its `", info(node.primitive).name, "` gives ", number(gap.first), " and ",
                       number(gap.second), " where float64 gives ", number(exact));
    if (error(gap.first) != error(gap.second)) {
      difference.suspect = devices_[error(gap.first) > error(gap.second) ? 0 : 1]->name();
      explanation_ += cat(", so suspect the kernel on ", difference.suspect);
    }
  }

  Replay& replay_;
  const Trace& trace_;
  int op_;
  const Body& body_;
  std::vector<Tensor> operands_;
  std::array<Backend*, 2> devices_;
  Backend& cpu_;
  std::string explanation_;
};

}  // namespace

OpComparer::OpComparer(Replay& replay, Backend& second, int threads)
    : replay_(replay), second_(second), cpu_(make_cpu_backend(threads)) {}

std::optional<Difference> OpComparer::compare(int op) {
  return OpOnTwoDevices(replay_, op, second_, *cpu_).find_difference();
}

}  // namespace nanhunt
