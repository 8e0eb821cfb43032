// A division by a count that the batch decides: of a mask, of a group's members, or a length.
#include <algorithm>

#include "audit/other_batches.h"
#include "audit/traps.h"

namespace nanhunt::traps {
namespace {

constexpr int kMostCountReplays = 3;

bool adds_up(const Node& node) {
  using enum Primitive;
  const bool combines =
      node.primitive == Reduce || node.primitive == Scatter || node.primitive == Scan;
  return (combines && node.combine == Combine::Sum) || node.primitive == Fold ||
         sums_products(node);
}

// Exactly one 1 along the last axis. No batch could have a row of zeros there.
bool is_one_hot(const Tensor& tensor) {
  if (tensor.shape().size() < 2 || tensor.shape().back() < 2 || !holds_only_zero_and_one(tensor)) {
    return false;
  }
  const std::vector<double> values = tensor.values();
  const int64_t length = tensor.shape().back();
  for (auto line = values.begin(); line != values.end(); line += length) {
    if (std::count(line, line + length, 1) != 1) {
      return false;
    }
  }
  return true;
}

class CountSearch {
 public:
  explicit CountSearch(RiskyNode& risky)
      : risky_(risky), auditor_(risky.auditor), trace_(risky.trace) {}

  bool triggers() {
    risky_.allow_replays(kMostCountReplays);
    if (!risky_.has_node_behind(adds_up)) {
      return length_is_zero();
    }
    const std::vector<View> deciding = deciding_views();
    std::vector<const Input*> inputs = batch_behind(trace_, deciding);
    std::erase_if(inputs, [&](const Input* input) {
      return std::ranges::count(risky_.sources, input->view.value, &View::value) == 0;
    });
    for (const Rows rows : {Rows::First, Rows::All}) {
      if (std::ranges::any_of(inputs, [&](const Input* input) { return empties(*input, rows); })) {
        return true;
      }
    }
    return std::ranges::any_of(inputs,
                               [&](const Input* input) { return has_unique_label(*input); }) ||
           std::ranges::any_of(deciding, [&](const View& mask) { return fails_test(mask); });
  }

 private:
  // The masks that are counted, and the indexes by which something is counted into groups.
  std::vector<View> deciding_views() const {
    std::vector<View> views;
    for (const View& view : risky_.sources) {
      if (trace_.type(view).dtype == DType::Bool ||
          (trace_.is_leaf(view.value) && holds_only_zero_and_one(auditor_.base.read(view)))) {
        views.push_back(view);
      }
    }
    for (const Place& earlier : risky_.nodes_behind) {
      const Body& body = *trace_.body(earlier.op);
      const bool groups = body.node(earlier.slot).primitive == Primitive::Scatter;
      if (groups || body.type(earlier.slot).dtype == DType::Bool) {
        std::ranges::copy_if(
            trace_.operands(earlier.op), std::back_inserter(views), [&](const View& operand) {
              return is_integer(trace_.type(operand).dtype) ||
                     (!groups && has_node(&body, adds_up) && earlier.op != risky_.place.op);
            });
      }
    }
    return views;
  }

  bool empties(const Input& input, Rows rows) {
    const Tensor tensor = auditor_.base.read(input.view);
    if (is_one_hot(tensor)) {
      Perturbation perturbation =
          first_row_repeated(auditor_, {&input}, rows == Rows::All ? INT64_MAX : 0);
      perturbation.description = cat("all rows of `", input.name, "` are of one class");
      return risky_.triggers(perturbation);
    }
    const auto with = [&](double value) {
      return risky_.triggers(filled(auditor_, input, rows, value));
    };
    // NaN stands for a missing value only in data that has some.
    return std::ranges::any_of(padding_values(auditor_, input, risky_.sources), with) ||
           (auditor_.base.backend().scan(tensor).nan > 0 && with(NAN));
  }

  // Gives the first row a label of its own, for a count of the other rows with the same label.
  bool has_unique_label(const Input& input) {
    const Tensor labels = auditor_.base.read(input.view);
    if (!is_integer(labels.dtype) || labels.size() != row_count(trace_, input)) {
      return false;
    }
    const std::vector<double> held = labels.values();
    const auto other = std::ranges::find_if(held, [&](double label) { return label != held[0]; });
    if (other == held.end()) {
      return false;
    }
    Perturbation perturbation =
        auditor_.perturbation(input.view.value, rows_of_input(trace_, input, 1, labels.size() - 1),
                              [&](double label) { return label == held[0] ? *other : label; });
    perturbation.description = cat("no other row of `", input.name, "` is ", number(held[0]));
    return risky_.triggers(perturbation);
  }

  // Makes every element fail the mask's test, for a count such as that of the losses above 0.
  bool fails_test(const View& mask) {
    const int op = trace_.producer(mask.value);
    if (op == kNone || risky_.layers.empty()) {
      return false;
    }
    std::vector<View> tested;
    std::ranges::copy_if(trace_.operands(op), std::back_inserter(tested),
                         [&](const View& operand) { return auditor_.varies[operand.value]; });
    if (tested.size() != 1 || !is_float(trace_.type(tested[0]).dtype) ||
        trace_.is_leaf(tested[0].value) || is_softmax(tested[0])) {
      return false;
    }
    // An element that fails the test in this batch shows a value that the tensor can hold.
    const Mask passes = zero_elements(auditor_.base.read(mask));
    const Tensor values = auditor_.base.read(tested[0]);
    if (std::ssize(passes) != values.size() || !any(passes)) {
      return false;
    }
    const double value = values.at(first_marked(passes));
    Perturbation perturbation =
        auditor_.perturbation(tested[0].value, values.layout, [&](double) { return value; });
    perturbation.description = cat(auditor_.name_of(tested[0].value), " is all ", number(value));
    return risky_.triggers(perturbation);
  }

  // A softmax adds up to 1, so its elements cannot all be small.
  bool is_softmax(const View& view) const {
    const Body* body = trace_.body(trace_.producer(view.value));
    return has_node(body, Primitive::Div) && !has_node(body, Primitive::Logistic);
  }

  // Sets a length to 0, for a sum that is divided by whole numbers from the batch.
  bool length_is_zero() {
    if (risky_.node.primitive != Primitive::Div || !risky_.layers.empty()) {
      return false;
    }
    const Source total = source_of_arg(auditor_.base, risky_.place, 0);
    const Source length = source_of_arg(auditor_.base, risky_.place, 1);
    if (total.node == nullptr || !adds_up(*total.node) || length.node != nullptr) {
      return false;
    }
    const auto is_count = [](double value) { return value >= 1 && value == std::round(value); };
    return std::ranges::any_of(batch_behind(trace_, risky_.sources), [&](const Input* input) {
      const Tensor lengths = auditor_.base.read(input->view);
      return input->view.value == length.value && lengths.size() > 1 &&
             std::ranges::all_of(lengths.values(), is_count) &&
             risky_.triggers(filled(auditor_, *input, Rows::First, 0));
    });
  }

  RiskyNode& risky_;
  Auditor& auditor_;
  const Trace& trace_;
};

}  // namespace

bool count_is_zero(RiskyNode& risky) {
  return info(risky.node.primitive).maths.pole && risky.can_reach_singular_point() &&
         CountSearch(risky).triggers();
}

}  // namespace nanhunt::traps
