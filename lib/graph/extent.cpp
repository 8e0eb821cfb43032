#include "graph/extent.h"

#include "graph/trace.h"

namespace nanhunt {
namespace {

Extent extent_of_tensor(const StoredTensor& stored) {
  return stored.excerpt
             ? Extent{stored.excerpt->first, stored.excerpt->first + stored.tensor.size()}
             : Extent{};
}

// A part of an operand gives the same part of the result only if the op is element-wise and the two
// have the same layout.
Extent extent_through(const Trace& trace, const Extent& known, const View& operand, int value) {
  if (known.is_whole() || known.is_empty()) {
    return known;
  }
  const Result& result = trace.result_of(value);
  const bool is_aligned = result.base == kNone && works_by_element(trace, trace.producer(value)) &&
                          trace.layout(operand) == trace.layout(result.view);
  return is_aligned ? known : Extent::none();
}

Extent extent_from(const Trace& trace, const std::vector<Extent>& of_values, int value) {
  const int base = trace.result_of(value).base;
  Extent extent = base == kNone || of_values[base].is_whole() ? Extent{} : Extent::none();
  for (const int position : operands_of_result(trace, value)) {
    const View& operand = trace.operands(trace.producer(value))[position];
    extent = extent & extent_through(trace, of_values[operand.value], operand, value);
  }
  return extent;
}

void add_op(const Trace& trace, int op, Extents& extents) {
  Extent of_op;
  bool follows = false;
  trace.for_each_read(op, [&](int value) {
    of_op = of_op & extents.of_values[value];
    follows = follows || extents.follows_omission[value];
  });
  for (const Result& result : trace.results(op)) {
    const int value = result.view.value;
    if (!of_op.is_whole() && !of_op.is_empty()) {
      of_op = of_op & extent_from(trace, extents.of_values, value);
    }
    if (trace.site(op).is_stored() && trace.stored_as(value)->excerpt) {
      of_op = Extent::none();
    }
  }
  for (const Result& result : trace.results(op)) {
    const StoredTensor* stored = trace.stored_as(result.view.value);
    extents.of_values[result.view.value] = stored == nullptr ? of_op : extent_of_tensor(*stored);
    extents.follows_omission[result.view.value] =
        follows || (stored != nullptr && stored->excerpt.has_value());
  }
  extents.of_ops[op] = of_op;
}

}  // namespace

Extents find_extents(const Trace& trace) {
  if (std::ranges::none_of(trace.tensors, [](const auto& x) { return x.excerpt.has_value(); })) {
    return {};
  }
  Extents extents{std::vector<Extent>(trace.values.size()), std::vector<Extent>(trace.ops.size()),
                  std::vector<bool>(trace.values.size())};
  for (int leaf = 0; trace.is_leaf(leaf); ++leaf) {
    if (const StoredTensor* stored = trace.stored_as(leaf)) {
      extents.of_values[leaf] = extent_of_tensor(*stored);
      extents.follows_omission[leaf] = stored->excerpt.has_value();
    }
  }
  for (int op = 0; op < trace.op_count(); ++op) {
    add_op(trace, op, extents);
  }
  return extents;
}

std::vector<int> operands_of_result(const Trace& trace, int value) {
  const int op = trace.producer(value);
  const Body* body = trace.body(op);
  const int count = trace.ops[op].operand_count;
  std::vector<bool> is_needed(count, true);
  if (body != nullptr) {
    is_needed.assign(body->slot_count(), false);
    const int output = body->outputs()[trace.result_index(value)];
    is_needed[output] = true;
    for (int slot = output; slot >= body->input_count(); --slot) {
      for (size_t arg = 0; is_needed[slot] && arg < body->node(slot).args.size(); ++arg) {
        is_needed[body->node(slot).args[arg]] = true;
      }
    }
  }
  std::vector<int> positions;
  for (int position = 0; position < count; ++position) {
    if (is_needed[position]) {
      positions.push_back(position);
    }
  }
  return positions;
}

Extent computable_extent(const Trace& trace, int value) {
  const std::vector<Extent>& of_values = trace.extents.of_values;
  return of_values.empty() ? Extent{} : extent_from(trace, of_values, value);
}

bool works_by_element(const Trace& trace, int op) {
  const Body* body = trace.body(op);
  return body != nullptr && std::ranges::all_of(body->nodes(), [&](const Node& node) {
           const bool repeats_one = node.primitive == Primitive::View &&
                                    element_count(body->type(node.args[0]).shape) == 1;
           return is_elementwise(node.primitive) || repeats_one;
         });
}

}  // namespace nanhunt
