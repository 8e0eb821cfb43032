#include <unordered_set>

#include "graph/limits.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

template <typename List>
void require_entry(int64_t number, const List& list, const char* what) {
  require(number >= 0 && number < std::ssize(list), what, " ", number, " does not exist");
}

template <typename List>
void require_optional_entry(int64_t number, const List& list, const char* what) {
  if (number != kNone) {
    require_entry(number, list, what);
  }
}

void validate_view(const Trace& trace, const View& view) {
  require_entry(view.value, trace.values, "value");
  require_entry(view.view_type, trace.view_types, "layout");
  const ValueInfo& value = trace.values[view.value];
  require(trace.type(view).dtype == value.dtype, "value ", view.value, " is ",
          info(value.dtype).name, " but is read as ", info(trace.type(view).dtype).name);
  require(trace.layout(view).fits(value.size), "a view reaches outside value ", view.value);
}

void validate_tensor_of(const Trace& trace, int value, int tensor) {
  require_entry(value, trace.values, "value");
  require_entry(tensor, trace.tensors, "tensor");
  const Tensor& data = trace.tensors[tensor].tensor;
  const std::optional<Excerpt>& excerpt = trace.tensors[tensor].excerpt;
  const int64_t size = excerpt ? excerpt->of : data.size();
  require(data.dtype == trace.values[value].dtype && size == trace.values[value].size, "tensor ",
          tensor, " has another type or size than value ", value);
  require(!excerpt || (excerpt->first >= 0 && excerpt->first <= size - data.size()), "tensor ",
          tensor, " reaches outside the buffer of which it is an excerpt");
}

void validate_tables(const Trace& trace) {
  for (const ViewType& view_type : trace.view_types) {
    validate_shape(view_type.type.shape);
    require(view_type.strides.size() == view_type.type.shape.size(),
            "a view has not one stride for each axis");
  }
  for (const std::vector<int>& stack : trace.stacks) {
    for (const int frame : stack) {
      require_entry(frame, trace.frames, "frame");
    }
  }
  for (const Site& site : trace.sites) {
    require_optional_entry(site.stack, trace.stacks, "stack");
    require_optional_entry(site.region, trace.regions, "region");
  }
}

void validate_regions(const Trace& trace) {
  for (const Region& region : trace.regions) {
    require_optional_entry(region.stack, trace.stacks, "stack");
    for (const CompiledResult& result : region.results) {
      validate_view(trace, result.view);
    }
  }
}

void define_leaves(Trace& trace) {
  for (const Leaf& leaf : trace.leaves) {
    validate_shape({leaf.size});
    trace.values.push_back({leaf.dtype, leaf.size, kNone});
    if (leaf.tensor != kNone) {
      validate_tensor_of(trace, static_cast<int>(trace.values.size()) - 1, leaf.tensor);
    }
  }
}

void define_results(Trace& trace, int op) {
  const int first_value = static_cast<int>(trace.values.size());
  for (int i = 0; i < trace.ops[op].result_count; ++i) {
    Result& result = trace.all_results[trace.ops[op].first_result + i];
    require_entry(result.view.view_type, trace.view_types, "layout");
    const Layout layout = trace.layout(result.view);
    ValueInfo value{trace.type(result.view).dtype, layout.size(), op};
    if (result.base != kNone) {
      require(result.base >= 0 && result.base < first_value, "its base is no earlier value");
      value.dtype = trace.values[result.base].dtype;
      value.size = trace.values[result.base].size;
    }
    result.view.value = first_value + i;
    trace.values.push_back(value);
    validate_view(trace, result.view);
    require(result.base != kNone || layout.is_dense(), "a result without a base leaves gaps");
    require(!trace.site(op).is_stored() || trace.stored.contains(result.view.value),
            "it has no body, yet its result is not stored");
  }
}

void validate_signature(const Trace& trace, int op, bool raised) {
  const Body* body = trace.body(op);
  const OpKind kind = trace.site(op).kind;
  require(!(raised || kind == OpKind::Fetch) || trace.results(op).empty(),
          "it can have no results");
  if (body == nullptr) {
    require(kind != OpKind::Compute || raised, "it has no body");
    return;
  }
  require(kind == OpKind::Compute, "an op of its kind can have no body");
  require(body->input_count() == std::ssize(trace.operands(op)) &&
              (raised || body->outputs().size() == trace.results(op).size()),
          "its body has another number of inputs or outputs");
  const auto require_type = [&](const View& view, int slot) {
    if (trace.type(view) != body->type(slot)) {
      fail("it has ", to_string(trace.type(view)), " where its body has ",
           to_string(body->type(slot)));
    }
  };
  for (int i = 0; i < body->input_count(); ++i) {
    require_type(trace.operands(op)[i], i);
  }
  for (size_t i = 0; i < trace.results(op).size(); ++i) {
    require_type(trace.results(op)[i].view, body->outputs()[i]);
  }
}

void validate_op(Trace& trace, int op) {
  const Op& entry = trace.ops[op];
  require_entry(entry.site, trace.sites, "site");
  require_optional_entry(entry.body, trace.bodies, "body");
  require_optional_entry(entry.iteration, trace.iterations, "iteration");
  require(entry.forward >= kNone && entry.forward < op, "its forward op does not precede it");
  for (const View& operand : trace.operands(op)) {
    validate_view(trace, operand);
  }
  define_results(trace, op);
  validate_signature(trace, op, trace.raised && trace.raised->op == op);
  require(!trace.is_raising_test(op) || !trace.operands(op).empty(),
          "the test that raised reads nothing");
}

void validate_samples(const Trace& trace, const Input& input) {
  if (input.sample_rows.empty()) {
    return;
  }
  const Shape& shape = trace.type(input.view).shape;
  int64_t left = shape.empty() ? 0 : shape[input.batch_axis];
  for (const int64_t rows : input.sample_rows) {
    require(rows >= 0 && rows <= left, "a sample of '", input.name, "' cannot have ", rows,
            " rows");
    left -= rows;
  }
  require(left == 0 &&
              (input.sample_ids.empty() || input.sample_ids.size() == input.sample_rows.size()),
          "the samples of '", input.name, "' do not match its rows");
}

void validate_names(Trace& trace) {
  for (const Input& input : trace.inputs) {
    validate_view(trace, input.view);
    require(trace.is_leaf(input.view.value), "the input '", input.name, "' is no leaf");
    const int64_t rank = std::ssize(trace.type(input.view).shape);
    require(input.batch_axis >= 0 && input.batch_axis < std::max<int64_t>(rank, 1), "the input '",
            input.name, "' has no axis ", input.batch_axis);
    validate_samples(trace, input);
    trace.input_by_name.emplace(input.name, static_cast<int>(&input - trace.inputs.data()));
  }
  std::unordered_set<std::string_view> names;
  for (const Output& output : trace.outputs) {
    validate_view(trace, output.view);
    require(names.insert(output.name).second, "two outputs are called '", output.name, "'");
  }
}

}  // namespace

void validate(Trace& trace) {
  require(trace.op_count() <= kMaxOps, "it has more than ", kMaxOps, " ops");
  trace.values.clear();
  trace.input_by_name.clear();
  validate_tables(trace);
  define_leaves(trace);
  if (trace.raised) {
    require_entry(trace.raised->op, trace.ops, "the raising op");
  }
  for (int op = 0; op < trace.op_count(); ++op) {
    try {
      validate_op(trace, op);
    } catch (const Error& error) {
      fail("in op ", op, ", ", error.what());
    }
  }
  for (const auto& [value, tensor] : trace.stored) {
    validate_tensor_of(trace, value, tensor);
  }
  for (const Collective& collective : trace.summary.collectives) {
    require_entry(collective.op, trace.ops, "the op of a collective");
  }
  validate_names(trace);
  validate_regions(trace);
  trace.extents = find_extents(trace);
}

}  // namespace nanhunt
