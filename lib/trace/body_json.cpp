#include "trace/attribute_names.h"
#include "trace/graph_reading.h"

namespace nanhunt {
namespace {

// Attributes whose default would silently stand for something else.
std::vector<const char*> required_attributes(Primitive primitive) {
  using enum Primitive;
  switch (primitive) {
    case Constant:
      return {"dtype", "value"};
    case Iota:
    case Convert:
    case Bitcast:
      return {"dtype"};
    case View:
    case Fold:
      return {"shape"};
    case Reduce:
      return {"combine", "axes"};
    case Scatter:
    case Scan:
      return {"combine"};
    default:
      return {};
  }
}

Node parse_node(const Json& json) {
  const Fields fields(json, "a node");
  Node node;
  node.primitive = parse_primitive(fields.text("op"));
  for (const char* key : required_attributes(node.primitive)) {
    require(fields.has(key), "a '", info(node.primitive).name, "' node has no '", key, "'");
  }
  for (const Json& arg : fields.list("args")) {
    node.args.push_back(as_index(arg, "args"));
  }
  if (fields.has("dtype")) {
    node.dtype = fields.dtype();
  }
  if (fields.has("value")) {
    node.value = as_complex(fields.at("value"), "value");
    if (fields.at("value").is_number_integer()) {
      node.integer = fields.integer("value");
    }
  }
  node.shape = fields.has("size") ? Shape{fields.integer("size")} : fields.integers("shape");
  validate_shape(node.shape);
  const bool row_major = node.primitive == Primitive::View && !fields.has("strides");
  node.strides = row_major ? row_major_strides(node.shape) : fields.integers("strides");
  node.offset = fields.integer("offset", 0);
  node.axes = fields.has("axis") ? Shape{fields.integer("axis")} : fields.integers("axes");
  node.low = fields.integers("low");
  node.high = fields.integers("high");
  node.dilations = fields.integers("dilations");
  node.groups = fields.integer("groups", 1);
  node.combine = fields.choice("combine", kCombineNames, node.combine);
  node.out_of_range = fields.choice("out_of_range", kOutOfRangeNames, node.out_of_range);
  node.wrap = fields.flag("wrap");
  node.labels = fields.flag("labels");
  node.ignore_nan = fields.flag("ignore_nan");
  node.descending = fields.flag("descending");
  node.saturate = fields.flag("saturate");
  node.blank = fields.integer("blank", 0);
  node.upper = fields.flag("upper");
  node.unit_diagonal = fields.flag("unit_diagonal");
  node.full = fields.flag("full");
  node.inverse = fields.flag("inverse");
  node.tf32 = fields.flag("tf32");
  node.message = fields.optional_text("message");
  return node;
}

}  // namespace

Body parse_body(const Json& json) {
  const Fields fields(json, "a body");
  std::vector<TensorType> inputs;
  for (const Json& entry : fields.list("inputs")) {
    const Fields input(entry, "a body's input");
    inputs.push_back({input.dtype(), input.integers("shape")});
    validate_shape(inputs.back().shape);
  }
  Body body(std::move(inputs));
  body.flush_denormals = fields.flag("flush_denormals");
  for (const Json& node : fields.list("nodes")) {
    body.add(parse_node(node));
  }
  for (const Json& slot : fields.list("outputs")) {
    body.add_output(as_index(slot, "outputs"));
  }
  return body;
}

}  // namespace nanhunt
