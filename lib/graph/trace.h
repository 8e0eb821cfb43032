// A trace in memory. docs/trace-format.md explains the parts.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <unordered_map>

#include "graph/body.h"
#include "graph/extent.h"
#include "graph/site.h"
#include "graph/summary.h"
#include "tensor/counts.h"

namespace nanhunt {

// A layout without its offset, so that many views share one.
struct ViewType {
  TensorType type;
  Shape strides;
};

// A tensor as an op sees it: a strided view of a value. A value is one version of a flat buffer.
struct View {
  int value = kNone;
  int view_type = kNone;
  int64_t offset = 0;
};

struct Result {
  View view;
  int base = kNone;  // For an in-place write, the value that supplies the rest of the buffer.
  std::optional<Counts> recorded;
};

struct Op {
  int site = kNone;
  int body = kNone;
  int forward = kNone;
  int iteration = kNone;
  int first_operand = 0;
  int operand_count = 0;
  int first_result = 0;
  int result_count = 0;
};

// Marks a stored tensor as a contiguous part of a larger buffer. If the tensor is empty, the whole
// buffer is omitted.
struct Excerpt {
  int64_t of = 0;  // The size of the buffer.
  int64_t first = 0;
  std::optional<Counts> recorded;  // This and `norm` describe the whole buffer.
  std::optional<double> norm;
};

struct StoredTensor {
  Tensor tensor;  // Flat.
  std::optional<uint64_t> hash;
  std::optional<Excerpt> excerpt{};
};

// A value that exists before the step.
struct Leaf {
  DType dtype = DType::Float32;
  int64_t size = 0;
  int tensor = kNone;
};

enum class InputRole : uint8_t { Batch, Parameter, Buffer, Optimizer, Gradient, Random, Constant };
inline constexpr std::array<std::string_view, 7> kInputRoleNames = {
    "batch", "parameter", "buffer", "optimizer", "gradient", "random", "constant"};

inline bool is_state(InputRole role) {
  return role == InputRole::Parameter || role == InputRole::Buffer ||
         role == InputRole::Optimizer || role == InputRole::Gradient;
}

struct Input {
  std::string name;
  InputRole role = InputRole::Constant;
  View view;
  int64_t batch_axis = 0;
  bool guessed = false;
  Shape sample_ids{};
  Shape sample_rows{};  // How many rows each sample takes, where that is not one.
};

// In order of priority as a symptom, so roles may be compared: up to Gradient is before the update.
enum class OutputRole : uint8_t { Loss, Gradient, State, Returned, Fetched };
inline constexpr std::array<std::string_view, 5> kOutputRoleNames = {"loss", "gradient", "state",
                                                                     "returned", "fetched"};

struct Output {
  std::string name;
  OutputRole role = OutputRole::Returned;
  View view;
  std::optional<Counts> recorded;
  bool excused = false;
};

// The counts of a value in the compiled run. Everything else in a trace comes from running the same
// ops eagerly.
struct CompiledResult {
  std::string name;
  View view;
  Counts recorded;
};

// Code that a compiler ran as a whole.
struct Region {
  std::string name;
  std::string compiler;
  int stack = kNone;
  bool redrawn = false;  // The eager run drew other random numbers than the compiled one.
  std::vector<CompiledResult> results{};
};

struct Raised {
  int op = kNone;
  std::string type;
  std::string message;
};

struct EarlierStep {
  int64_t step = 0;
  std::optional<double> loss;
  std::optional<double> gradient_norm;
  std::optional<double> parameter_norm;
  std::optional<double> learning_rate;
  std::optional<double> loss_scale;
  std::map<std::string, double> parameter_norms;
  std::map<std::string, double> gradient_norms{};
  std::vector<double> group_rates{};  // Of the groups of parameters after the first.
};

// A hyperparameter of the optimizer, as it was in this step.
struct Setting {
  std::string name;
  double value = 0;
};

struct ValueInfo {
  DType dtype = DType::Float32;
  int64_t size = 0;
  int producer = kNone;
};

struct Trace {
  std::string path;
  Summary summary;

  std::vector<StoredTensor> tensors;
  std::vector<Leaf> leaves;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::unordered_map<int, int> stored;  // From value to tensor.

  std::vector<Frame> frames;
  std::vector<std::vector<int>> stacks;
  std::vector<Site> sites;
  std::vector<Body> bodies;
  std::vector<ViewType> view_types;
  std::vector<Shape> iterations;

  std::vector<Op> ops;
  std::vector<View> all_operands;
  std::vector<Result> all_results;

  std::vector<Region> regions;
  std::optional<Raised> raised;
  std::vector<EarlierStep> history;
  std::vector<Setting> settings;

  // Filled by validate(). The members below need a validated trace.
  std::vector<ValueInfo> values;
  std::unordered_map<std::string, int> input_by_name;
  Extents extents;

  int op_count() const { return static_cast<int>(ops.size()); }
  const Site& site(int op) const { return sites[ops[op].site]; }
  const Body* body(int op) const { return ops[op].body == kNone ? nullptr : &bodies[ops[op].body]; }
  std::span<const View> operands(int op) const {
    return std::span(all_operands).subspan(ops[op].first_operand, ops[op].operand_count);
  }
  std::span<const Result> results(int op) const {
    return std::span(all_results).subspan(ops[op].first_result, ops[op].result_count);
  }

  bool is_leaf(int value) const { return value < std::ssize(leaves); }
  int producer(int value) const { return values[value].producer; }
  const Result& result_of(int value) const { return all_results[value - leaves.size()]; }
  // The value's index among the results of its op.
  int result_index(int value) const { return value - results(producer(value)).front().view.value; }

  // The tensor of a leaf, a pin or an opaque result; else null.
  const StoredTensor* stored_as(int value) const;
  // Null unless the trace stores only a part of the value, or none of it.
  const Excerpt* excerpt_of(int value) const;
  bool omits_tensors() const { return !extents.of_values.empty(); }
  Extent extent(int value) const { return omits_tensors() ? extents.of_values[value] : Extent{}; }
  Extent extent_of_op(int op) const { return omits_tensors() ? extents.of_ops[op] : Extent{}; }
  // Whether it omits tensors without which the step cannot be replayed as far as its symptom.
  bool is_partial() const;

  const TensorType& type(const View& view) const { return view_types[view.view_type].type; }
  Layout layout(const View& view) const {
    const ViewType& shared = view_types[view.view_type];
    return {shared.type.shape, shared.strides, view.offset};
  }

  // Calls visit(value) for each value that the op needs: its operands and its results' bases.
  template <typename Visit>
  void for_each_read(int op, Visit&& visit) const {
    for (const View& operand : operands(op)) {
      visit(operand.value);
    }
    for (const Result& result : results(op)) {
      if (result.base != kNone) {
        visit(result.base);
      }
    }
  }

  Shape iteration(int op) const {
    return ops[op].iteration == kNone ? Shape{} : iterations[ops[op].iteration];
  }
  std::vector<Frame> stack(int op) const;
  // The innermost frame in the user's code, else the innermost of all, else null.
  const Frame* location(int op) const { return location_in(site(op).stack); }
  const Frame* location_in(int stack) const;
  // location(), with Frame::library set if the op was called from a library such as transformers.
  std::optional<Frame> full_location(int op) const;
  // Whether the op is the program's own test of a tensor, as in `assert x.isfinite().all()`, and
  // the program raised because of it.
  bool is_raising_test(int op) const {
    return raised && raised->op == op && site(op).kind == OpKind::Fetch;
  }
  // The input of which a state output is the next version, or null.
  const Input* earlier_version(const Output& output) const;
  // Whether the two ops are runs of one call in the source, as in a loop or a checkpoint.
  bool same_call(int op, int other) const;
};

// Checks every reference, shape and bound, and fills the derived members. Throws Error.
void validate(Trace& trace);

}  // namespace nanhunt
