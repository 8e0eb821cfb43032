#include "graph/body_cut.h"

#include <algorithm>

#include "graph/chunks.h"

namespace nanhunt {
namespace {

// Cutting a gather's table takes an extra node to shift its indexes, which a short axis does not
// repay.
constexpr int64_t kShortAxis = 8;

Shape shape_of_indexes(const Body& body, const Node& node) {
  Shape shape;
  for (size_t arg = node.first_index(); arg < node.args.size(); ++arg) {
    shape = broadcast_shapes(shape, body.type(node.args[arg]).shape);
  }
  return shape;
}

Box with_trailing_axes(Box box, const Box& other, size_t from_axis) {
  box.first.insert(box.first.end(), other.first.begin() + from_axis, other.first.end());
  box.shape.insert(box.shape.end(), other.shape.begin() + from_axis, other.shape.end());
  return box;
}

int add_view(Body& body, int slot, const Layout& view) {
  if (view.shape == body.type(slot).shape && view.offset == 0 && view.is_row_major()) {
    return slot;
  }
  return body.add({.primitive = Primitive::View,
                   .args = {slot},
                   .shape = view.shape,
                   .strides = view.strides,
                   .offset = view.offset});
}

// Whether the slot is a view of 0, 1, 2, ...
bool views_iota(const Body& body, int slot) {
  const auto is = [&](int other, Primitive primitive) {
    return !body.is_input(other) && body.node(other).primitive == primitive;
  };
  return is(slot, Primitive::View) && is(body.node(slot).args[0], Primitive::Iota) &&
         info(body.type(slot).dtype).bytes >= 4;
}

int64_t read_count(const Body& body, int slot) {
  int64_t count = std::ranges::count(body.outputs(), slot);
  for (const Node& node : body.nodes()) {
    count += std::ranges::count(node.args, slot);
  }
  return count;
}

}  // namespace

BodyCut::BodyCut(const Body& body, std::vector<std::pair<int, Box>> wanted, CutOptions options)
    : old_(&body),
      options_(std::move(options)),
      wanted_(std::move(wanted)),
      needed_(body.slot_count()) {
  for (const auto& [slot, box] : wanted_) {
    include(needed_[slot], box);
  }
  for (int slot = old_->slot_count(); slot-- > old_->input_count();) {
    const std::optional<Box>& box = needed_[slot];
    if (!box || std::ranges::binary_search(options_.given, slot)) {
      continue;
    }
    const CutNode& planned = planned_[slot] = plan(slot, *box);
    for (size_t arg = 0; arg < planned.args.size(); ++arg) {
      if (const std::optional<Box>& part = planned.args[arg]) {
        include(needed_[planned.node.args[arg]], *part);
      }
    }
  }
  options_.indexes = nullptr;  // Its captures may not outlive this call.
}

std::optional<Box> BodyCut::part(int slot) const {
  const auto planned = planned_.find(slot);
  return planned == planned_.end() ? needed_[slot] : planned->second.made;
}

const Shape& BodyCut::arg_shape(const CutNode& planned, size_t arg) const {
  return old_->type(planned.node.args[arg]).shape;
}

void BodyCut::contract(Box& box, size_t axis, int64_t length) const {
  const ContractionWindow& window = options_.window;
  const bool cut = length == window.length;
  box.set(axis, cut ? window.first : 0, cut ? window.size : length);
}

BodyCut::CutNode BodyCut::plan(int slot, const Box& box) const {
  using enum Primitive;
  CutNode planned{old_->node(slot), box, {}, {}};
  Node& node = planned.node;
  const Shape& result = old_->type(slot).shape;
  const Family family = info(node.primitive).family;
  const Reads reads = info(node.primitive).reads;
  for (size_t arg = 0; arg < node.args.size(); ++arg) {
    const bool by_element = family == Family::Element || family == Family::Check;
    planned.args.emplace_back(by_element ? box.before_broadcast(arg_shape(planned, arg))
                                         : Box::whole(arg_shape(planned, arg)));
  }
  if (node.primitive == Constant) {
    node.shape = box.shape;
  } else if (node.primitive == Iota) {
    node.shape = {box.first[0] + box.shape[0]};
    planned.made = Box::whole(node.shape);
  } else if (node.primitive == Primitive::View) {
    const Layout read = part_of({node.shape, node.strides, node.offset}, box);
    planned.args[0] = box_read_by(read, arg_shape(planned, 0));
  } else if (family == Family::Axes) {
    plan_axes(planned);
  } else if (node.primitive == Dot) {
    plan_dot(planned);
  } else if (node.primitive == Conv && node.groups == 1) {
    plan_convolution(planned);
  } else if (node.primitive == Concat && element_count(result) > 0) {
    plan_concat(planned);
  } else if (node.primitive == Pad) {
    plan_pad(planned);
  } else if (reads == Reads::Indexed) {
    plan_indexing(planned);
  } else if (reads == Reads::Matrix || reads == Reads::LastAxis) {
    plan_batch(planned, reads == Reads::Matrix ? 2 : 1, result);
  } else if (reads == Reads::Sample) {
    plan_batch(planned, result.size() - 1, result);
  } else if (family != Family::Element && family != Family::Check) {
    planned.made = Box::whole(result);
  }
  return planned;
}

void BodyCut::plan_axes(CutNode& planned) const {
  Box part = planned.made;
  for (const int64_t axis : planned.node.axes) {
    const int64_t length = arg_shape(planned, 0)[axis];
    if (planned.node.primitive == Primitive::Reduce) {
      contract(part, axis, length);
    } else if (planned.node.primitive == Primitive::Scan) {
      part.set(axis, 0, part.first[axis] + part.shape[axis]);
    } else {
      part.set(axis, 0, length);
    }
  }
  if (info(planned.node.primitive).reads != Reads::Reduced) {
    planned.made = part;
  }
  planned.args[0] = part;
}

void BodyCut::plan_dot(CutNode& planned) const {
  const size_t last = planned.made.shape.size() - 1;
  Box left = planned.made;
  Box right = planned.made;
  contract(left, last, arg_shape(planned, 0)[last]);
  contract(right, last - 1, arg_shape(planned, 0)[last]);
  planned.args = {left, right};
}

void BodyCut::plan_convolution(CutNode& planned) const {
  Node& node = planned.node;
  Box& made = planned.made;
  Box input = Box::whole(arg_shape(planned, 0));
  Box weight = Box::whole(arg_shape(planned, 1));
  input.set(0, made.first[0], made.shape[0]);
  weight.set(0, made.first[1], made.shape[1]);
  contract(input, 1, input.shape[1]);
  contract(weight, 1, weight.shape[1]);
  for (size_t axis = 2; axis < made.shape.size(); ++axis) {
    const size_t spatial = axis - 2;
    const int64_t length = input.shape[axis];
    const int64_t begin = made.first[axis] * node.strides[spatial] - node.low[spatial];
    const int64_t end = begin + (made.shape[axis] - 1) * node.strides[spatial] +
                        (weight.shape[axis] - 1) * node.dilations[spatial] + 1;
    const int64_t first = std::clamp<int64_t>(begin, 0, length);
    input.set(axis, first, std::clamp(end, first, length) - first);
    node.low[spatial] = std::clamp<int64_t>(-begin, 0, std::max<int64_t>(end - begin, 0));
    node.high[spatial] = end - begin - node.low[spatial] - input.shape[axis];
  }
  planned.args = {input, weight};
}

void BodyCut::plan_concat(CutNode& planned) const {
  const int64_t axis = planned.node.axis();
  int64_t begin = planned.made.first[axis];
  for (size_t arg = 0; arg < planned.args.size(); ++arg) {
    const int64_t length = arg_shape(planned, arg)[axis];
    const int64_t first = std::max<int64_t>(begin, 0);
    Box part = planned.made;
    part.set(axis, first, std::min(begin + planned.made.shape[axis], length) - first);
    planned.args[arg] = part.shape[axis] > 0 ? std::optional(part) : std::nullopt;
    begin -= length;
  }
}

void BodyCut::plan_pad(CutNode& planned) const {
  Node& node = planned.node;
  Box inner = planned.made;
  for (size_t axis = 0; axis < inner.shape.size(); ++axis) {
    const int64_t length = arg_shape(planned, 0)[axis];
    const int64_t size = planned.made.shape[axis];
    const int64_t begin = planned.made.first[axis] - node.low[axis];
    const int64_t first = std::clamp<int64_t>(begin, 0, length);
    inner.set(axis, first, std::clamp(begin + size, first, length) - first);
    node.low[axis] = std::clamp<int64_t>(-begin, 0, size);
    node.high[axis] = size - node.low[axis] - inner.shape[axis];
  }
  planned.args[0] = inner;
}

// The lowest and the highest index in a part of a slot, where they are known.
std::optional<std::pair<int64_t, int64_t>> BodyCut::index_range(int slot, const Box& part) const {
  if (views_iota(*old_, slot)) {
    const Node& view = old_->node(slot);
    const Box read = box_read_by(part_of({view.shape, view.strides, view.offset}, part),
                                 old_->type(view.args[0]).shape);
    return std::pair(read.first[0], read.first[0] + read.shape[0] - 1);
  }
  if (!options_.indexes) {
    return std::nullopt;
  }
  const auto [low, high] = std::ranges::minmax(part_of(options_.indexes(slot), part).values());
  if (low < 0 || high > kMaxElements) {
    return std::nullopt;
  }
  return std::pair(static_cast<int64_t>(low), static_cast<int64_t>(high));
}

void BodyCut::plan_indexing(CutNode& planned) const {
  const Node& node = planned.node;
  const bool gathers = node.primitive == Primitive::Gather;
  const size_t indexed_axes = node.args.size() - node.first_index();
  const Shape all_indexes = shape_of_indexes(*old_, node);
  Box indexes = Box::whole(all_indexes);
  for (size_t axis = 0; axis < all_indexes.size(); ++axis) {
    if (gathers) {
      indexes.set(axis, planned.made.first[axis], planned.made.shape[axis]);
    } else {
      contract(indexes, axis, all_indexes[axis]);
    }
  }

  const Shape& table = arg_shape(planned, 0);
  Box source = with_trailing_axes(
      Box::whole({table.begin(), table.begin() + std::ssize(node.args) - node.first_index()}),
      planned.made, gathers ? all_indexes.size() : indexed_axes);
  for (size_t axis = 0; axis < indexed_axes; ++axis) {
    const size_t arg = node.first_index() + axis;
    const Box part = indexes.before_broadcast(arg_shape(planned, arg));
    planned.args[arg] = part;
    const bool is_worth_it = table[axis] > kShortAxis || views_iota(*old_, node.args[arg]);
    if (gathers && is_worth_it && element_count(part.shape) > 0) {
      if (const auto range = index_range(node.args[arg], part);
          range && range->second < table[axis]) {
        source.set(axis, range->first, range->second - range->first + 1);
      }
    }
  }
  planned.args[0] = source;
  if (gathers) {
    planned.index_shifts.assign(source.first.begin(), source.first.begin() + indexed_axes);
  } else {
    planned.args[1] =
        with_trailing_axes(indexes, source, indexed_axes).before_broadcast(arg_shape(planned, 1));
    planned.made = source;
  }
}

// For primitives whose leading axes are a batch, and whose last `own_axes` are needed whole.
void BodyCut::plan_batch(CutNode& planned, size_t own_axes, const Shape& result) const {
  const size_t batch_axes = result.size() - own_axes;
  Box batch = planned.made;
  batch.first.resize(batch_axes);
  batch.shape.resize(batch_axes);
  planned.made = with_trailing_axes(batch, Box::whole(result), batch_axes);
  for (size_t arg = 0; arg < planned.args.size(); ++arg) {
    planned.args[arg] = with_trailing_axes(batch, Box::whole(arg_shape(planned, arg)), batch_axes);
  }
}

Layout BodyCut::moved_view(const CutNode& planned) const {
  const Node& node = planned.node;
  const Shape& source = arg_shape(planned, 0);
  return read_within(part_of({node.shape, node.strides, node.offset}, planned.made), source,
                     part(node.args[0]).value_or(Box::whole(source)));
}

Body BodyCut::build() const {
  struct Made {
    int slot;
    Box box;
  };
  std::map<int, Made> made;
  std::vector<TensorType> inputs;
  for (int slot = 0; slot < old_->slot_count(); ++slot) {
    if (const std::optional<Box>& box = needed_[slot]; box && !planned_.contains(slot)) {
      made[slot] = {static_cast<int>(inputs.size()), *box};
      inputs.push_back({old_->type(slot).dtype, box->shape});
    }
  }
  Body body(inputs);
  body.flush_denormals = old_->flush_denormals;
  const auto take = [&](int slot, Box part) {
    const Made& source = made.at(slot);
    std::ranges::transform(part.first, source.box.first, part.first.begin(), std::minus<>());
    return add_view(body, source.slot, part_of(Layout::row_major(source.box.shape), part));
  };

  for (const auto& [slot, planned] : planned_) {
    Node node = planned.node;
    if (node.primitive == Primitive::View) {
      made[slot] = {add_view(body, made.at(node.args[0]).slot, moved_view(planned)), planned.made};
      continue;
    }
    node.args.clear();
    for (size_t arg = 0; arg < planned.args.size(); ++arg) {
      if (const std::optional<Box>& part = planned.args[arg]) {
        node.args.push_back(take(planned.node.args[arg], *part));
      }
    }
    for (size_t axis = 0; axis < planned.index_shifts.size(); ++axis) {
      if (const int64_t shift = planned.index_shifts[axis]; shift != 0) {
        int& index = node.args[1 + axis];
        const int amount = body.add({.primitive = Primitive::Constant,
                                     .dtype = body.type(index).dtype,
                                     .value = static_cast<double>(shift),
                                     .integer = shift});
        index = body.add({.primitive = Primitive::Sub, .args = {index, amount}});
      }
    }
    made[slot] = {body.add(std::move(node)), planned.made};
  }
  for (const auto& [slot, box] : wanted_) {
    body.add_output(take(slot, box));
  }
  return body;
}

bool BodyCut::fits_in_place() const {
  for (const auto& [slot, planned] : planned_) {
    const std::vector<int>& args = planned.node.args;
    for (size_t arg = 0; arg < args.size() && planned.node.primitive != Primitive::View; ++arg) {
      if (!planned.args[arg] || planned.args[arg] != part(args[arg])) {
        return false;
      }
    }
    // Indexes are shifted in place by moving their view of an iota, so no other node may read it.
    for (size_t axis = 0; axis < planned.index_shifts.size(); ++axis) {
      const int index = args[1 + axis];
      if (planned.index_shifts[axis] != 0 &&
          (!views_iota(*old_, index) || read_count(*old_, index) > 1)) {
        return false;
      }
    }
  }
  return std::ranges::all_of(wanted_,
                             [&](const auto& one) { return one.second == part(one.first); });
}

Body BodyCut::build_in_place() const {
  const auto type_of = [&](int slot) {
    const std::optional<Box> box = part(slot);
    return TensorType{old_->type(slot).dtype, box ? box->shape : Shape{0}};
  };
  std::vector<TensorType> inputs;
  inputs.reserve(old_->input_count());
  for (int slot = 0; slot < old_->input_count(); ++slot) {
    inputs.push_back(type_of(slot));
  }
  std::vector<int64_t> shifts(old_->slot_count());
  for (const auto& [slot, planned] : planned_) {
    for (size_t axis = 0; axis < planned.index_shifts.size(); ++axis) {
      shifts[planned.node.args[1 + axis]] += planned.index_shifts[axis];
    }
  }
  Body body(inputs);
  body.flush_denormals = old_->flush_denormals;
  for (int slot = old_->input_count(); slot < old_->slot_count(); ++slot) {
    const auto planned = planned_.find(slot);
    if (planned == planned_.end()) {
      const TensorType type = type_of(slot);
      body.add({.primitive = Primitive::Constant, .dtype = type.dtype, .shape = type.shape});
      continue;
    }
    Node node = planned->second.node;
    if (node.primitive == Primitive::View) {
      const Layout view = moved_view(planned->second);
      node.shape = view.shape;
      node.strides = view.strides;
      node.offset = view.offset - shifts[slot];
    }
    body.add(std::move(node));
  }
  return body;
}

std::vector<int64_t> contracted_lengths(const Body& body) {
  std::vector<int64_t> lengths;
  for (const Node& node : body.nodes()) {
    if (node.primitive == Primitive::Reduce) {
      for (const int64_t axis : node.axes) {
        lengths.push_back(body.type(node.args[0]).shape[axis]);
      }
    } else if (node.primitive == Primitive::Dot) {
      lengths.push_back(body.type(node.args[0]).shape.back());
    } else if (node.primitive == Primitive::Conv) {
      lengths.push_back(body.type(node.args[0]).shape[1]);
    } else if (node.primitive == Primitive::Scatter) {
      const Shape indexes = shape_of_indexes(body, node);
      lengths.insert(lengths.end(), indexes.begin(), indexes.end());
    }
  }
  return lengths;
}

}  // namespace nanhunt
