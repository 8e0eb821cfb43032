#include "trace/graph_reading.h"
#include "trace/readers.h"

namespace nanhunt {
namespace {

StoredTensor parse_tensor(const Fields& fields) {
  const Json& values = as_list(fields.at("values"), "values");
  const int64_t size = std::ssize(values);
  require(fields.integer("size", size) == size, "a tensor has not as many values as its size says");
  const Tensor tensor = Tensor::zeros(fields.dtype(), {size});
  for (int64_t i = 0; i < size; ++i) {
    if (is_integer(tensor.dtype)) {
      tensor.set_integer(i, as_integer(values[i], "values"));
    } else {
      tensor.set(i, as_complex(values[i], "values"));
    }
  }
  return {tensor, std::nullopt, parse_excerpt(fields)};
}

Result parse_result(const Fields& fields, Trace& trace) {
  const int value = static_cast<int>(trace.leaves.size() + trace.all_results.size());
  require(fields.index("value", value) == value, "the next result must be value ", value);
  const View view{value, parse_view_type(fields, fields.dtype(), trace),
                  fields.integer("offset", 0)};
  return {view, fields.index("base", kNone), parse_recorded(fields)};
}

Op parse_op(const Fields& fields, Trace& trace) {
  Op op{fields.index("site"), fields.index("body", kNone), fields.index("forward", kNone)};
  if (fields.has("iteration")) {
    op.iteration = static_cast<int>(trace.iterations.size());
    trace.iterations.push_back(fields.integers("iteration"));
  }
  op.first_operand = static_cast<int>(trace.all_operands.size());
  for (const Json& operand : fields.list("operands")) {
    trace.all_operands.push_back(parse_view(operand, trace));
    ++op.operand_count;
  }
  op.first_result = static_cast<int>(trace.all_results.size());
  for (const Json& result : fields.list("results")) {
    trace.all_results.push_back(parse_result(Fields(result, "a result"), trace));
    ++op.result_count;
  }
  return op;
}

}  // namespace

Trace read_text_form(std::string_view text) {
  const Json json = parse_json(text);
  if (!json.is_object() || !json.contains("summary") || !json["summary"].is_object() ||
      !json["summary"].contains("format")) {
    throw NotATrace("is JSON, but not a nanhunt trace: it has no summary with a format version");
  }
  const Fields graph(json, "the trace");
  Trace trace;
  trace.summary = parse_summary(graph.at("summary"));
  for (const Json& tensor : graph.list("tensors")) {
    trace.tensors.push_back(parse_tensor(Fields(tensor, "a tensor")));
  }
  parse_tables(graph, trace);
  for (const Json& op : as_list(graph.at("ops"), "ops")) {
    try {
      trace.ops.push_back(parse_op(Fields(op, "it"), trace));
    } catch (const Error& error) {
      fail("in op ", trace.ops.size(), ", ", error.what());
    }
  }
  parse_annotations(graph, trace);
  return trace;
}

}  // namespace nanhunt
