// A norm, a distance or a standard deviation that can be 0, where its root has an infinite slope
// and nothing can be divided by it.
#include <algorithm>

#include "audit/other_batches.h"
#include "audit/traps.h"

namespace nanhunt::traps {
namespace {

// Enough to try an op whose kernel copes with 0 on more than one row.
constexpr int kMostNormReplays = 3;
constexpr size_t kMostZeroedInputs = 4;

bool is_magnitude(const RiskyNode& risky, const Place& earlier) {
  using enum Primitive;
  const Node& node = risky.node_at(earlier);
  const bool is_quadratic = node.primitive == Mul || node.primitive == Dot;
  if (is_quadratic) {
    const Source left = source_of_arg(risky.auditor.base, earlier, 0);
    const Source right = source_of_arg(risky.auditor.base, earlier, 1);
    return left.node == right.node && left.value == right.value;
  }
  return node.primitive == Abs || node.primitive == Pow || node.primitive == Hypot;
}

// Only norms count. The log of plain data, such as a price, is no trap, although the trace cannot
// rule out a 0.
bool takes_a_norm(const RiskyNode& risky) {
  using enum Primitive;
  const auto combines = [](const Node& node) {
    return node.primitive == Reduce || node.primitive == Dot || node.primitive == Hypot ||
           node.primitive == Sqrt;
  };
  const Maths& maths = info(risky.node.primitive).maths;
  if (!maths.is_bounded() && !maths.pole) {
    return true;
  }
  const bool is_root = risky.node.primitive == Sqrt || risky.node.primitive == Pow;
  return (is_root || risky.has_node_behind(combines)) &&
         std::ranges::any_of(risky.nodes_behind,
                             [&](const Place& earlier) { return is_magnitude(risky, earlier); });
}

class NormSearch {
 public:
  explicit NormSearch(RiskyNode& risky)
      : risky_(risky),
        auditor_(risky.auditor),
        trace_(risky.trace),
        inputs_(batch_behind(trace_, risky.sources)) {
    std::ranges::copy_if(inputs_, std::back_inserter(data_), [&](const Input* input) {
      return !holds_only_zero_and_one(auditor_.base.read(input->view));
    });
  }

  // The likeliest first.
  bool triggers() {
    risky_.allow_replays(kMostNormReplays);
    return risky_.triggers(equal_pairs(Rows::First)) || risky_.triggers(equal_pairs(Rows::All)) ||
           has_exact_prediction(Rows::First) || has_zero_rows(Rows::First) ||
           risky_.triggers(equal_rows(1)) || has_exact_prediction(Rows::All) ||
           risky_.triggers(equal_rows(INT64_MAX)) || has_zero_rows(Rows::All) ||
           risky_.triggers(zero_activations());
  }

 private:
  // Inputs of one type, as the two sides of a pair are, get the rows of the first of them.
  Perturbation equal_pairs(Rows rows) const {
    Perturbation perturbation;
    std::string example;
    for (const Input* input : inputs_) {
      const Input* partner = *std::ranges::find_if(inputs_, [&](const Input* other) {
        return trace_.type(other->view) == trace_.type(input->view) &&
               other->batch_axis == input->batch_axis && is_data(other) == is_data(input);
      });
      if (partner != input) {
        const Tensor from =
            auditor_.base.read(partner->view).with_layout(rows_of_input(trace_, *partner, rows));
        perturbation.add(
            auditor_.perturbation(input->view.value, rows_of_input(trace_, *input, rows), from));
        const char* first = rows == Rows::First ? "a row of `" : "each row of `";
        example += cat(example.empty() ? first : ", and that of `", input->name,
                       "` equals that of `", partner->name, "`");
      }
    }
    perturbation.description = example;
    return perturbation;
  }

  bool is_data(const Input* input) const { return std::ranges::count(data_, input) > 0; }

  bool has_exact_prediction(Rows rows) {
    return std::ranges::any_of(risky_.nodes_behind, [&](const Place& earlier) {
      return risky_.node_at(earlier).primitive == Primitive::Sub &&
             (risky_.triggers(exact_prediction(earlier, 0, rows)) ||
              risky_.triggers(exact_prediction(earlier, 1, rows)));
    });
  }

  // If one side of a difference is an input, such as a target, gives it the other side's values.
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
        operand_behind(*trace_.body(difference.op), risky_.node_at(difference).args[side]);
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
            "` equals what it is compared with in ", op_and_location(trace_, difference.op));
    return perturbation;
  }

  // A whole batch of zeros is likely only for an input that goes straight into the norm, as rewards
  // do.
  bool has_zero_rows(Rows rows) {
    size_t tried = 0;
    return std::ranges::any_of(data_, [&](const Input* input) {
      return (rows == Rows::First || is_source(*input)) && ++tried <= kMostZeroedInputs &&
             risky_.triggers(filled(auditor_, *input, rows, 0));
    });
  }

  bool is_source(const Input& input) const {
    return std::ranges::count(risky_.sources, input.view.value, &View::value) > 0;
  }

  Perturbation equal_rows(int64_t copies) const {
    Perturbation perturbation = first_row_repeated(auditor_, inputs_, copies);
    perturbation.description = cat(copies == 1 ? "two" : "all", " rows of the batch are equal");
    return perturbation;
  }

  // Sets a row of each layer's result to 0, which some row of data would do, whatever the bias.
  Perturbation zero_activations() const {
    Perturbation perturbation;
    for (const View& layer : risky_.layers) {
      Layout row = trace_.layout(layer);
      if (!row.shape.empty() && row.size() > 0) {
        row.shape.front() = 1;
        perturbation.add(auditor_.perturbation(layer.value, row, [](double) { return 0; }));
      }
    }
    for (const Input* input : data_) {
      if (!risky_.layers.empty() && is_source(*input)) {
        perturbation.add(filled(auditor_, *input, Rows::First, 0));
      }
    }
    perturbation.description = "a row is 0 in " + auditor_.names_of(perturbation);
    return perturbation;
  }

  RiskyNode& risky_;
  Auditor& auditor_;
  const Trace& trace_;
  std::vector<const Input*> inputs_;
  std::vector<const Input*> data_;  // Those that are no masks.
};

}  // namespace

bool norm_is_zero(RiskyNode& risky) {
  return risky.can_reach_singular_point() && takes_a_norm(risky) && NormSearch(risky).triggers();
}

}  // namespace nanhunt::traps
