// The executor: runs a trace on a backend, as recorded or with edits.
//
// run() goes through the ops once, counts the NaN and Inf of each result, and frees each value at
// its last use. Afterwards buffer() and read() give any value, and recompute those that are gone.
#pragma once

#include <deque>
#include <functional>
#include <unordered_set>

#include "graph/box.h"
#include "kernels/device.h"
#include "replay/retention.h"
#include "replay/what_if.h"

namespace nanhunt {

struct ReplayOptions {
  // With one, some values are kept or cached. Without, each is freed at its last use.
  std::shared_ptr<Retention> (*retention)(const Trace&) = nullptr;
  // The most work that may be done, in elements. Negative for no limit.
  int64_t work_limit = -1;
  // Memory that nothing has written reads as NaN where it holds floats, and not as 0.
  bool poisons_unwritten = false;
  std::function<void(int tensor)> before_stored_use{};
  std::function<void(int done, int total)> on_progress{};
  std::function<void(const Output&, const Tensor&)> on_output{};
  // Called by run() after each op, while its operands and results are still at hand.
  std::function<void(int op)> on_op{};
};

// A value cannot be computed: its op raises, the trace omits what it is computed from, or it would
// take more than the work limit.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Omitted : public Unavailable {
 public:
  Omitted() : Unavailable("it needs a tensor that the trace omits to stay within its size limit") {}
};

// The op at which a replay ends early, as for an index out of range.
struct Stop {
  int op = kNone;
  KernelFault::Kind kind = KernelFault::Kind::FailedCheck;
  std::string message;
};

class Replay {
 public:
  Replay(const Trace& trace, Backend& backend, ReplayOptions options);
  // A what-if. It recomputes only what its edits change, and takes the rest from `base`.
  // Pins do not apply to what depends on an edit.
  Replay(Replay& base, WhatIf edits);

  // Runs the step once, up to the first op that stops. It passes over ops that read omitted
  // tensors.
  void run();

  const Trace& trace() const { return trace_; }
  Backend& backend() const { return backend_; }
  // The replay without edits. What-ifs are based on it, and never on each other.
  Replay& root() { return base_ == nullptr ? *this : *base_; }
  bool has_run() const { return has_run_; }
  bool has_work_limit() const { return options_.work_limit >= 0; }

  // What run() saw. Counts are empty for what it did not reach.
  const std::optional<Stop>& stop() const { return stop_; }
  const std::optional<Counts>& counts(int value) const { return counts_[value]; }
  const std::optional<Counts>& output_counts(int output) const { return output_counts_[output]; }

  // The integers and booleans that the program fetched, by op.
  const std::map<int, std::vector<double>>& decisions() const { return decisions_; }
  // The counts of the result that later ops read: the recording's, where it was not replayed.
  std::optional<Counts> known_counts(int value) const;

  // Whether the value, or any operand of the op, depends on an edit.
  bool is_changed(int value) const { return changed_[value]; }
  bool reads_changed(int op) const;
  bool is_pinned(int value) const { return !changed_[value] && trace_.stored.contains(value); }
  const WhatIf& edits() const { return edits_; }

  // The op's body and operands, edits included. Null for an op without a body.
  const Body* body(int op) const;
  Tensor operand(int op, int index, const Box* part = nullptr);
  std::vector<Tensor> operands(int op);
  template <typename Visit>
  void for_each_read(int op, Visit&& visit) const {
    trace_.for_each_read(op, visit);
    if (const auto edit = edits_.ops.find(op); edit != edits_.ops.end()) {
      for (const ExtraOperand& extra : edit->second.extras) {
        if (!extra.data) {
          visit(extra.view.value);
        }
      }
    }
  }

  // These recompute what is no longer held, and throw Unavailable where they cannot. Like the
  // operands above, what they give is in the host's memory.
  Tensor buffer(int value);
  Tensor read(const View& view) { return buffer(view.value).with_layout(trace_.layout(view)); }

  // Counts work towards the limit.
  void charge(int64_t work);

  // For a Retention: holds a value beyond its last use, and frees it.
  void keep(int value);
  void drop(int value) { held_[value] = {}; }
  // Whether the step's values are far too large to be all cached.
  bool is_large_step() const { return is_large_step_; }

 private:
  static constexpr int kUnedited = 0;

  struct Held {
    std::shared_ptr<std::byte> memory;
    DType dtype = DType::Float32;
    bool kept = false;                       // It outlives its last use.
    bool cached = false;                     // It does so only while there is room.
    bool owned = false;                      // It may be overwritten once it is dead.
    std::shared_ptr<std::byte> host_copy{};  // Of memory on a device, once it has been read.
  };

  // Values kept only while there is room, oldest first.
  struct Cache {
    std::deque<int> values;
    int64_t bytes = 0;
  };

  // An op's tensors, in the backend's memory.
  struct Binding {
    std::vector<Tensor> operands;
    std::vector<Tensor> destinations;
  };

  bool equals_base(int value) const { return base_ != nullptr && versions_[value] == kUnedited; }
  bool is_available(int value) const;
  // The first gives it in whichever memory holds it, and the second in the backend's.
  Tensor available(int value);
  Tensor for_backend(int value);
  Tensor stored_tensor(int tensor);
  Tensor repeated_excerpt(int tensor);
  void hold(int value, const Tensor& buffer, bool owned);

  std::vector<int> with_missing_ancestors(const std::vector<int>& ops) const;
  // With `wanted` kNone this is the step's own run, else a recomputation of that value.
  void execute(const std::vector<int>& ops, int wanted);
  void note_last_uses(const std::vector<int>& ops);
  // Gives how many of the ops it has done, or 0 if one stopped.
  size_t execute_batch(std::span<const int> ops, int wanted);
  void report_progress(size_t done, size_t total) const;
  void release_dead(int op, int wanted);
  // On the CPU, runs the first of the ops. A device runs several before it is waited for.
  std::vector<Completion> run_batch(std::span<const int> ops);
  std::vector<Completion> run_batch_on_device(std::span<const int> ops);
  std::vector<Counts> take_stored_results(int op);
  Binding bind(int op);
  void hold_results(int op, const Binding& binding);
  void drop_results(std::span<const int> ops);
  Tensor result_buffer(int op, const Result& result, DType dtype, std::vector<Tensor>& operands);
  Tensor converted(Tensor tensor, DType dtype);

  // Whether the op makes one large result in one pass over the elements, with no edit or pin.
  bool is_large_pass(int op) const;
  // The first ops, if several can run as one body.
  std::span<const int> fusable_start(std::span<const int> ops) const;
  bool needs_only_counts(int value, int after_op) const;
  std::vector<Completion> run_fused(std::span<const int> ops);

  // For each value that is freed early and recomputed in the backward pass: its real last use.
  using LateUses = std::unordered_map<int, int>;
  LateUses plan_recomputing(const std::vector<int>& ops);
  void recompute_operands(int op, const LateUses& late_uses);

  bool may_reuse() const;
  void execute_or_reuse(const std::vector<int>& ops);
  // An earlier replay that ran the op on the same bits, or null.
  const Replay* find_same_run(int op) const;
  void compare_results(int op);
  void take_observations(int op, const Replay& other);
  void remember_if_finite();

  void observe(int op, const std::vector<Counts>& counts);
  bool has_counts_of_result(const Output& output) const;
  void observe_outputs(int value);

  static bool has_large_values(const Trace& trace);
  void add_to_cache(int value, bool make_room);

  const Trace& trace_;
  Backend& backend_;
  Device* device_ = as_device(backend_);
  ReplayOptions options_;
  std::shared_ptr<Retention> retention_ =
      options_.retention == nullptr ? nullptr : options_.retention(trace_);
  Replay* base_ = nullptr;
  WhatIf edits_;

  std::vector<Held> held_;
  std::vector<bool> changed_;
  // For each value, the first what-if that is known to give the same bits, or kUnedited. Two
  // replays whose versions of a value are equal have the same bits in it.
  std::vector<int> versions_;
  int what_if_count_ = 0;
  // What the last what-if that ended finite saw, with a few of its values.
  std::shared_ptr<Replay> last_finite_;
  std::vector<int> last_use_;  // By value, among the ops being executed.
  std::vector<int> released_;  // Values that may have died with the current op.
  bool is_large_step_ = has_large_values(trace_);
  Cache cache_;
  Cache recomputed_cache_;  // For the values that the retention expects to recompute.
  std::unordered_set<int> checked_tensors_;
  std::deque<std::pair<int, Tensor>> repeated_excerpts_;  // The latest few.
  int64_t work_ = 0;

  bool has_run_ = false;
  std::optional<Stop> stop_;
  std::vector<std::optional<Counts>> counts_;
  std::vector<std::optional<Counts>> output_counts_;
  std::map<int, std::vector<double>> decisions_;
  std::unordered_multimap<int, int> outputs_by_value_;
};

// From this size on, a value's memory matters.
inline constexpr int64_t kLargeElements = int64_t{1} << 18;

inline constexpr int64_t kRecomputedCacheBytes = int64_t{64} << 20;

int64_t bytes_of(const ValueInfo& value);
// Whether the body only works on elements or moves them, and cannot raise.
bool is_one_pass(const Body* body);

// What a node costs, in elements.
int64_t work_of(const Body& body, int slot);

}  // namespace nanhunt
