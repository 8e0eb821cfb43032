#include "diff/recorded_results.h"

#include "bisect/bisect.h"
#include "blame/structure.h"
#include "diff/continuity.h"

#include "blame/retention.h"
#include "finding/wording.h"

namespace nanhunt {
namespace {

constexpr size_t kMostSuspects = 16;
// A framework may add up a long sum in a worse order than the replay does.
constexpr double kErrorOfSums = 1e-4;

double largest_recorded(const Trace& trace, int value) {
  if (trace.is_leaf(value) || trace.result_of(value).base != kNone) {
    return -1;
  }
  return trace.result_of(value).recorded.value_or(Counts{.max_abs = -1}).max_abs;
}

bool is_stored_result(const Trace& trace, int value) {
  return !trace.is_leaf(value) && trace.site(trace.producer(value)).is_stored();
}

Both<int> producers_of(const StepPair& step, const Both<int>& values) {
  return {step.trace(kA).producer(values[kA]), step.trace(kB).producer(values[kB])};
}

class KernelSearch {
 public:
  KernelSearch(const StepPair& step, const Numbering& exact, const Numbering& numbering,
               bool leaves_have_same_bits)
      : step_(step), exact_(exact), numbering_(numbering), apart_(step.trace(kA).values.size()) {
    std::fill_n(apart_.begin(), step.trace(kA).leaves.size(),
                leaves_have_same_bits ? 0 : info(DType::Float32).epsilon);
  }

  std::optional<LocatedDifference> run() {
    const Trace& trace = step_.trace(kA);
    std::optional<LocatedDifference> stored;
    for (int op = 0; op < trace.op_count() && !stored; ++op) {
      double inherited = 0;
      trace.for_each_read(op, [&](int value) { inherited = std::max(inherited, apart_[value]); });
      for (const Result& result : trace.results(op)) {
        const int value = result.view.value;
        const bool is_exact = inherited == 0 && exact_.is_shared(kA, value);
        apart_[value] = is_exact ? 0 : std::max(inherited, info(DType::Float32).epsilon);
        const Both<int> pair = {value, (is_exact ? exact_ : numbering_).counterpart(kA, value, kB)};
        if (pair[kB] == kNone || !step_.matters[kA][value]) {
          continue;
        }
        if (is_stored_result(trace, value) && is_stored_result(step_.trace(kB), pair[kB])) {
          stored = stored ? stored : compare_stored(pair, is_exact);
        } else if (step_.drift == 0) {
          compare_magnitudes(pair, is_exact);
        }
      }
    }
    const std::optional<LocatedDifference> computed = check_suspects();
    return computed ? computed : stored;
  }

 private:
  std::optional<LocatedDifference> compare_stored(const Both<int>& pair, bool is_exact) {
    Both<Tensor> results;
    for (const size_t side : kSides) {
      const Trace& trace = step_.trace(side);
      results[side] =
          contents_of(trace, {pair[side], trace.layout(trace.result_of(pair[side]).view)});
    }
    if (!results[kA] || !results[kB] || results[kA].shape() != results[kB].shape()) {
      return std::nullopt;
    }
    const Distance apart = distance(results[kA], results[kB]);
    apart_[pair[kA]] = std::max(apart_[pair[kA]], apart.relative());
    const double tolerance = is_exact ? std::max(relative_error(results[kA].dtype), kErrorOfSums)
                                      : step_.kernel_tolerance();
    if (!apart.widest || apart.relative() <= tolerance ||
        (!is_exact && !is_inexact(results[kA].dtype))) {
      return std::nullopt;
    }
    const Both<int> ops = producers_of(step_, pair);
    return LocatedDifference{describe_stored(step_, ops, *apart.widest, results[kA].shape()), ops,
                             step_.trace(kA).summary.collective_at(ops[kA]) != nullptr};
  }

  // After any rounding, a ReLU or a maximum may fall the other way, so only a wide gap counts.
  void compare_magnitudes(const Both<int>& pair, bool is_exact) {
    const Both<double> sizes = {largest_recorded(step_.trace(kA), pair[kA]),
                                largest_recorded(step_.trace(kB), pair[kB])};
    if (std::ranges::min(sizes) < 0 || sizes[kA] == sizes[kB]) {
      return;
    }
    const double gap = std::fabs(sizes[kA] - sizes[kB]) / std::ranges::max(sizes);
    double& apart = apart_[pair[kA]];
    const double allowed = is_exact ? relative_error(step_.trace(kA).values[pair[kA]].dtype)
                                    : std::max(step_.has_narrow_floats ? 0.25 : 0.01, 100 * apart);
    if (gap > allowed && suspects_.size() < kMostSuspects) {
      suspects_.push_back(pair);
    }
    apart = std::max(apart, gap);
  }

  // For each suspect, its largest magnitude on replay if the recording is too far from that.
  std::vector<std::optional<double>> deviations(size_t side) const {
    const Trace& trace = step_.trace(side);
    const Trace wide = in_float64(trace);
    const ReplayOptions options{.retention = keep_for_blame};
    Replay own(trace, step_.cpu(), options);
    Replay exact(wide, step_.cpu(), options);
    std::vector<std::optional<double>> found(suspects_.size());
    try {
      for (size_t i = 0; i < suspects_.size(); ++i) {
        const int value = suspects_[i][side];
        const Tensor replayed = own.buffer(value);
        const double largest = step_.cpu().scan(replayed).max_abs;
        const Body* body = trace.body(trace.producer(value));
        const auto adds_up = [](const Node& node) {
          return !is_elementwise_or_move(node.primitive);
        };
        double share = 2 * relative_error(replayed.dtype);
        share += has_node(body, adds_up) ? kErrorOfSums : 0;
        share += has_node(body, &Node::tf32) ? step_.kernel_tolerance() : 0;
        const double unexplained =
            std::fabs(largest_recorded(trace, value) - largest) - share * largest;
        if (unexplained > 0) {
          const Gap error = distance(replayed, exact.buffer(value)).widest.value_or(Gap{0, 0, 0});
          if (unexplained >
              4 * error_margin(replayed.size()) * std::fabs(error.first - error.second)) {
            found[i] = largest;
          }
        }
      }
    } catch (const Unavailable&) {
      return found;
    }
    return found;
  }

  std::optional<LocatedDifference> check_suspects() const {
    if (suspects_.empty()) {
      return std::nullopt;
    }
    const Both<std::vector<std::optional<double>>> found = {deviations(kA), deviations(kB)};
    for (size_t i = 0; i < suspects_.size(); ++i) {
      for (const size_t side : kSides) {
        if (const std::optional<double>& replayed = found[side][i]) {
          const Both<int>& pair = suspects_[i];
          const Both<int> ops = producers_of(step_, pair);
          const Both<double> recorded = {largest_recorded(step_.trace(kA), pair[kA]),
                                         largest_recorded(step_.trace(kB), pair[kB])};
          const bool is_alone = !found[other(side)][i];
          return LocatedDifference{describe_kernel(step_, ops, recorded, *replayed,
                                                   is_alone ? std::optional(side) : std::nullopt),
                                   ops};
        }
      }
    }
    return std::nullopt;
  }

  const StepPair& step_;
  const Numbering& exact_;
  const Numbering& numbering_;
  std::vector<double> apart_;  // By A's value: the widest relative gap at it or on the way to it.
  std::vector<Both<int>> suspects_;
};

bool is_bad(const Result& result) {
  return result.recorded.value_or(Counts{}).bad() > 0;
}

bool has_failed(const Trace& trace) {
  return (trace.summary.symptom && !trace.summary.spike && trace.summary.failed_itself()) ||
         std::ranges::any_of(trace.outputs, [&](const Output& output) {
           const int value = output.view.value;
           return output.role <= OutputRole::Gradient && !trace.is_leaf(value) &&
                  is_bad(trace.result_of(value));
         });
}

int first_bad_in_one(const StepPair& step, const Numbering& numbering, size_t side) {
  const Trace& other_trace = step.trace(other(side));
  for (const Result& result : step.trace(side).all_results) {
    const int partner = numbering.counterpart(side, result.view.value, other(side));
    if (is_bad(result) && partner != kNone &&
        (other_trace.is_leaf(partner) || !is_bad(other_trace.result_of(partner)))) {
      return step.trace(side).producer(result.view.value);
    }
  }
  return kNone;
}

}  // namespace

bool recorded_alike(const StepPair& step, const Numbering& exact) {
  const Trace& first = step.trace(kA);
  const Trace& second = step.trace(kB);
  // What compiled code gave is not recorded op by op.
  const bool compile_alike =
      std::ranges::equal(first.regions, second.regions, {}, &Region::compiler, &Region::compiler);
  return compile_alike && std::ranges::all_of(first.all_results, [&](const Result& result) {
           const int value = result.view.value;
           const int partner = exact.counterpart(kA, value, kB);
           if (partner == kNone || second.is_leaf(partner) ||
               exact.counterpart(kA, value, kA) != value) {
             return true;
           }
           if (is_stored_result(first, value)) {
             return content_hash(first, value) == content_hash(second, partner);
           }
           const std::optional<Counts>& theirs = second.result_of(partner).recorded;
           return !result.recorded || !theirs || result.recorded == theirs;
         });
}

std::optional<LocatedDifference> find_kernel_difference(const StepPair& step,
                                                        const Numbering& exact,
                                                        const Numbering& numbering,
                                                        bool leaves_have_same_bits) {
  return KernelSearch(step, exact, numbering, leaves_have_same_bits).run();
}

std::optional<LocatedDifference> find_one_sided_failure(const StepPair& step,
                                                        const Numbering& numbering) {
  if (has_failed(step.trace(kA)) == has_failed(step.trace(kB))) {
    return std::nullopt;
  }
  const size_t side = has_failed(step.trace(kA)) ? kA : kB;
  const Trace& trace = step.trace(side);
  const Report report = bisect_step(*step.sessions[side]);
  const Finding* finding = report.findings.empty() ? nullptr : &report.findings.front();
  Both<int> ops = {kNone, kNone};
  ops[side] = finding != nullptr && finding->op ? finding->op->index
                                                : first_bad_in_one(step, numbering, side);
  if (ops[side] != kNone && !trace.results(ops[side]).empty()) {
    const int partner =
        numbering.counterpart(side, trace.results(ops[side])[0].view.value, other(side));
    ops[other(side)] = partner == kNone ? kNone : step.trace(other(side)).producer(partner);
  }
  return LocatedDifference{describe_failure(step, side, ops, finding), ops,
                           trace.summary.received_fault()};
}

}  // namespace nanhunt
