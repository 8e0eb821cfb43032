// Reading and writing a body, side by side, so that no attribute is known to only one of them.
#include "trace/graph_reading.h"
#include "trace/graph_writing.h"

namespace nanhunt {
namespace {

// In the order of the enums Combine and OutOfRange.
constexpr std::array<std::string_view, 6> kCombineNames = {"set", "sum", "prod",
                                                           "max", "min", "logsumexp"};
constexpr std::array<std::string_view, 4> kOutOfRangeNames = {"raise", "clamp", "fill", "drop"};

constexpr auto kNodeFlags = std::to_array<std::pair<const char*, bool Node::*>>({
    {"wrap", &Node::wrap},
    {"labels", &Node::labels},
    {"ignore_nan", &Node::ignore_nan},
    {"descending", &Node::descending},
    {"saturate", &Node::saturate},
    {"upper", &Node::upper},
    {"unit_diagonal", &Node::unit_diagonal},
    {"full", &Node::full},
    {"inverse", &Node::inverse},
    {"tf32", &Node::tf32},
});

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
  node.blank = fields.integer("blank", 0);
  for (const auto& [key, flag] : kNodeFlags) {
    node.*flag = fields.flag(key);
  }
  node.message = fields.optional_text("message");
  return node;
}

void add_shape_attributes(const Node& node, JsonObjectBuilder& fields) {
  using enum Primitive;
  const auto is = [&](std::initializer_list<Primitive> primitives) {
    return std::ranges::count(primitives, node.primitive) > 0;
  };
  if (is({Constant, Iota, Convert, Bitcast})) {
    fields.set("dtype", info(node.dtype).name);
  }
  if (is({Constant}) || node.value != 0.0) {
    fields.set("value", node.integer ? OrderedJson(*node.integer) : to_json(node.value));
  }
  if (is({Iota, Nonzero})) {
    fields.set("size", node.shape.front());
  } else if (is({View, Fold}) || !node.shape.empty()) {
    fields.set("shape", node.shape);
  }
  fields.unless("strides", node.strides, is({View}) ? row_major_strides(node.shape) : Shape{});
  fields.unless("offset", node.offset);
  if (is({Reduce})) {
    fields.set("axes", node.axes);
  } else if (!node.axes.empty()) {
    fields.set("axis", node.axis());
  }
  if (is({Reduce, ArgReduce, Scan, Scatter})) {
    fields.set("combine", name_in(kCombineNames, node.combine));
  }
}

OrderedJson node_to_json(const Node& node) {
  JsonObjectBuilder fields({{"op", info(node.primitive).name}});
  fields.unless("args", node.args);
  add_shape_attributes(node, fields);
  fields.unless("low", node.low)
      .unless("high", node.high)
      .unless("dilations", node.dilations)
      .unless<int64_t>("groups", node.groups, 1)
      .unless("blank", node.blank)
      .unless<std::string>("out_of_range", name_in(kOutOfRangeNames, node.out_of_range), "raise");
  for (const auto& [key, flag] : kNodeFlags) {
    fields.unless(key, node.*flag);
  }
  return fields.unless("message", node.message).json();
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

OrderedJson body_to_json(const Body& body) {
  OrderedJson json = {{"inputs", OrderedJson::array()}, {"nodes", OrderedJson::array()}};
  for (int slot = 0; slot < body.input_count(); ++slot) {
    const TensorType& type = body.type(slot);
    json["inputs"].push_back({{"dtype", info(type.dtype).name}, {"shape", type.shape}});
  }
  for (const Node& node : body.nodes()) {
    json["nodes"].push_back(node_to_json(node));
  }
  json["outputs"] = body.outputs();
  if (body.flush_denormals) {
    json["flush_denormals"] = true;
  }
  return json;
}

}  // namespace nanhunt
