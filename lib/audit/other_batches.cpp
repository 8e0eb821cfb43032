#include "audit/other_batches.h"

#include <algorithm>

namespace nanhunt {

Layout rows_of_input(const Trace& trace, const Input& input, int64_t first, int64_t count) {
  Layout rows = trace.layout(input.view);
  if (!rows.shape.empty()) {
    rows.shape[input.batch_axis] = count;
    rows.offset += first * rows.strides[input.batch_axis];
  }
  return rows;
}

Layout rows_of_input(const Trace& trace, const Input& input, Rows rows) {
  return rows_of_input(trace, input, 0, rows == Rows::First ? 1 : row_count(trace, input));
}

Perturbation filled(const Auditor& auditor, const Input& input, Rows rows, double value) {
  const Layout part = rows_of_input(auditor.trace, input, rows);
  Perturbation perturbation =
      auditor.perturbation(input.view.value, part, [&](double) { return value; });
  const bool is_flag = auditor.trace.type(input.view).dtype == DType::Bool;
  perturbation.description =
      cat(rows == Rows::First ? "a row of `" : "`", input.name, "` is ",
          part.size() > 1 ? "all " : "", is_flag ? (value == 0 ? "false" : "true") : number(value));
  return perturbation;
}

Perturbation first_row_repeated(const Auditor& auditor, const std::vector<const Input*>& inputs,
                                int64_t count) {
  const Trace& trace = auditor.trace;
  Perturbation perturbation;
  for (const Input* input : inputs) {
    const int64_t copies = std::min(count, row_count(trace, *input) - 1);
    if (copies > 0) {
      const Layout rows = rows_of_input(trace, *input, 1, copies);
      const Tensor first =
          auditor.base.read(input->view).with_layout(rows_of_input(trace, *input, Rows::First));
      perturbation.add(
          auditor.perturbation(input->view.value, rows, first.broadcast_to(rows.shape)));
    }
  }
  return perturbation;
}

std::set<double> padding_values(const Auditor& auditor, const Input& input,
                                const std::vector<View>& sources) {
  const DType dtype = auditor.trace.type(input.view).dtype;
  if (dtype == DType::Bool) {
    return {0, 1};
  }
  std::set<double> values = {0};
  std::vector<double> held = auditor.base.read(input.view).values();
  std::erase_if(held, [](double value) { return std::isnan(value); });
  if (!held.empty()) {
    const auto [low, high] = std::ranges::minmax(held);
    values.insert({low, high});
  }
  std::vector<View> conditions = sources;
  std::erase_if(conditions,
                [&](const View& view) { return auditor.trace.type(view).dtype != DType::Bool; });
  for (const double constant : auditor.constants_in(conditions)) {
    values.insert(is_float(dtype) ? constant : std::round(constant));
  }
  return values;
}

std::vector<const Input*> batch_behind(const Trace& trace, const std::vector<View>& views) {
  std::vector<bool> needed(trace.values.size());
  for (const View& view : views) {
    needed[view.value] = true;
  }
  const auto is_needed = [&](const Result& result) -> bool { return needed[result.view.value]; };
  for (int op = trace.op_count(); op-- > 0;) {
    if (std::ranges::any_of(trace.results(op), is_needed)) {
      trace.for_each_read(op, [&](int value) { needed[value] = true; });
    }
  }
  std::vector<const Input*> inputs;
  for (const Input& input : trace.inputs) {
    if (input.role == InputRole::Batch && needed[input.view.value] &&
        trace.layout(input.view).size() > 0 && !is_complex(trace.type(input.view).dtype)) {
      inputs.push_back(&input);
    }
  }
  return inputs;
}

}  // namespace nanhunt
