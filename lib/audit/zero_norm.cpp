// A norm, a distance or a standard deviation that can be 0, where its root has an infinite slope
// and nothing can be divided by it.
#include <algorithm>

#include "audit/other_batches.h"
#include "audit/traps.h"

namespace nanhunt::traps {
namespace {

// Enough to try an op whose kernel copes with 0 on more than one row.
constexpr int kMostNormReplays = 3;
constexpr size_t kMostBlankInputs = 4;

bool is_magnitude(const Hazard& hazard, const Place& step) {
  using enum Primitive;
  const Node& node = hazard.node_at(step);
  const bool is_quadratic = node.primitive == Mul || node.primitive == Dot;
  if (is_quadratic) {
    const Source left = source_of_arg(hazard.auditor.base, step, 0);
    const Source right = source_of_arg(hazard.auditor.base, step, 1);
    return left.node == right.node && left.value == right.value;
  }
  return node.primitive == Abs || node.primitive == Pow || node.primitive == Hypot;
}

// The log of a price is no trap, though the price could be 0 for all that the trace tells.
bool takes_a_norm(const Hazard& hazard) {
  using enum Primitive;
  const auto combines = [](const Node& node) {
    return node.primitive == Reduce || node.primitive == Dot || node.primitive == Hypot ||
           node.primitive == Sqrt;
  };
  const Maths& maths = info(hazard.node.primitive).maths;
  if (!maths.is_bounded() && !maths.pole) {
    return true;
  }
  const bool is_root = hazard.node.primitive == Sqrt || hazard.node.primitive == Pow;
  return (is_root || hazard.has_step(combines)) &&
         std::ranges::any_of(hazard.steps,
                             [&](const Place& step) { return is_magnitude(hazard, step); });
}

class NormSearch {
 public:
  explicit NormSearch(Hazard& hazard)
      : hazard_(hazard),
        auditor_(hazard.auditor),
        trace_(hazard.trace),
        inputs_(batch_behind(trace_, hazard.sources)) {
    std::ranges::copy_if(inputs_, std::back_inserter(data_), [&](const Input* input) {
      return !holds_only_zero_and_one(auditor_.base.read(input->view));
    });
  }

  // The likeliest first.
  bool springs() {
    hazard_.allow_replays(kMostNormReplays);
    return hazard_.springs(equal_twins(Rows::First)) || hazard_.springs(equal_twins(Rows::All)) ||
           has_exact_prediction(Rows::First) || has_blank(Rows::First) ||
           hazard_.springs(equal_rows(1)) || has_exact_prediction(Rows::All) ||
           hazard_.springs(equal_rows(INT64_MAX)) || has_blank(Rows::All) ||
           hazard_.springs(zero_activations());
  }

 private:
  // Inputs of one type, as the two sides of a pair are, get the rows of the first of them.
  Perturbation equal_twins(Rows rows) const {
    Perturbation perturbation;
    std::string example;
    for (const Input* input : inputs_) {
      const Input* twin = *std::ranges::find_if(inputs_, [&](const Input* other) {
        return trace_.type(other->view) == trace_.type(input->view) &&
               other->batch_axis == input->batch_axis && is_data(other) == is_data(input);
      });
      if (twin != input) {
        const Tensor from =
            auditor_.base.read(twin->view).with_layout(rows_of_input(trace_, *twin, rows));
        perturbation.add(
            auditor_.perturbation(input->view.value, rows_of_input(trace_, *input, rows), from));
        const char* first = rows == Rows::First ? "a row of `" : "each row of `";
        example += cat(example.empty() ? first : ", and that of `", input->name,
                       "` equals that of `", twin->name, "`");
      }
    }
    perturbation.description = example;
    return perturbation;
  }

  bool is_data(const Input* input) const { return std::ranges::count(data_, input) > 0; }

  bool has_exact_prediction(Rows rows) {
    return std::ranges::any_of(hazard_.steps, [&](const Place& step) {
      return hazard_.node_at(step).primitive == Primitive::Sub &&
             (hazard_.springs(exact_prediction(step, 0, rows)) ||
              hazard_.springs(exact_prediction(step, 1, rows)));
    });
  }

  // Where one side of a difference is an input, that gets the values of the other side.
  Perturbation exact_prediction(const Place& difference, size_t side, Rows rows) const {
    const Source target = source_of_arg(auditor_.base, difference, side);
    const auto input = std::ranges::find(inputs_, target.value,
                                         [](const Input* each) { return each->view.value; });
    const Shape& shape = trace_.body(difference.op)->type(difference.slot).shape;
    if (target.node != nullptr || input == inputs_.end() ||
        !is_float(trace_.type((*input)->view).dtype)) {
      return {};
    }
    // An operand that is a slice of the input says which of its elements are meant.
    const int operand =
        operand_behind(*trace_.body(difference.op), hazard_.node_at(difference).args[side]);
    const bool is_direct =
        operand != kNone && trace_.operands(difference.op)[operand].value == target.value;
    Layout part =
        trace_.layout(is_direct ? trace_.operands(difference.op)[operand] : (*input)->view);
    if (part.size() != element_count(shape) || part.shape.empty()) {
      return {};
    }
    if (rows == Rows::First) {
      part.shape.front() = 1;
    }
    BodyValues values(auditor_.base, difference.op);
    Perturbation perturbation =
        auditor_.perturbation(target.value, part, values.aligned_arg(difference.slot, 1 - side));
    perturbation.description =
        cat(rows == Rows::First ? "a row of `" : "`", (*input)->name,
            "` equals what it is compared with in ", op_and_place(trace_, difference.op));
    return perturbation;
  }

  // A whole batch of zeros is likely only of what goes straight into the norm, as rewards do.
  bool has_blank(Rows rows) {
    size_t tried = 0;
    return std::ranges::any_of(data_, [&](const Input* input) {
      return (rows == Rows::First || is_source(*input)) && ++tried <= kMostBlankInputs &&
             hazard_.springs(filled(auditor_, *input, rows, 0));
    });
  }

  bool is_source(const Input& input) const {
    return std::ranges::count(hazard_.sources, input.view.value, &View::value) > 0;
  }

  Perturbation equal_rows(int64_t copies) const {
    Perturbation perturbation = first_row_repeated(auditor_, inputs_, copies);
    perturbation.description = cat(copies == 1 ? "two" : "all", " rows of the batch are equal");
    return perturbation;
  }

  // For some row of data a linear layer gives 0, whatever its bias.
  Perturbation zero_activations() const {
    Perturbation perturbation;
    for (const View& layer : hazard_.layers) {
      Layout row = trace_.layout(layer);
      if (!row.shape.empty() && row.size() > 0) {
        row.shape.front() = 1;
        perturbation.add(auditor_.perturbation(layer.value, row, [](double) { return 0; }));
      }
    }
    for (const Input* input : data_) {
      if (!hazard_.layers.empty() && is_source(*input)) {
        perturbation.add(filled(auditor_, *input, Rows::First, 0));
      }
    }
    perturbation.description = "a row is 0 in " + auditor_.names_of(perturbation);
    return perturbation;
  }

  Hazard& hazard_;
  Auditor& auditor_;
  const Trace& trace_;
  std::vector<const Input*> inputs_;
  std::vector<const Input*> data_;  // Those that are no masks.
};

}  // namespace

bool norm_is_zero(Hazard& hazard) {
  return hazard.can_reach_singular_point() && takes_a_norm(hazard) && NormSearch(hazard).springs();
}

}  // namespace nanhunt::traps
