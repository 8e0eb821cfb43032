#include "graph/body_cut.h"

#include <algorithm>

#include "graph/chunks.h"

namespace nanhunt {
namespace {

// A shorter axis is not worth the node that shifts its indexes.
constexpr int64_t kShortAxis = 8;

Shape shape_of_indexes(const Body& body, const Node& node) {
  Shape shape;
  for (size_t arg = node.first_index(); arg < node.args.size(); ++arg) {
    shape = broadcast_shapes(shape, body.type(node.args[arg]).shape);
  }
  return shape;
}

Box joined(Box box, const Box& other, size_t from_axis) {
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
    const Step& step = steps_[slot] = plan(slot, *box);
    for (size_t arg = 0; arg < step.args.size(); ++arg) {
      if (const std::optional<Box>& part = step.args[arg]) {
        include(needed_[step.node.args[arg]], *part);
      }
    }
  }
  options_.indexes = nullptr;  // What it refers to need not outlive the call.
}

std::optional<Box> BodyCut::part(int slot) const {
  const auto step = steps_.find(slot);
  return step == steps_.end() ? needed_[slot] : step->second.made;
}

const Shape& BodyCut::arg_shape(const Step& step, size_t arg) const {
  return old_->type(step.node.args[arg]).shape;
}

void BodyCut::contract(Box& box, size_t axis, int64_t length) const {
  const ContractionWindow& window = options_.window;
  const bool cut = length == window.length;
  box.set(axis, cut ? window.first : 0, cut ? window.size : length);
}

BodyCut::Step BodyCut::plan(int slot, const Box& box) const {
  using enum Primitive;
  Step step{old_->node(slot), box, {}, {}};
  Node& node = step.node;
  const Shape& result = old_->type(slot).shape;
  const Family family = info(node.primitive).family;
  for (size_t arg = 0; arg < node.args.size(); ++arg) {
    const bool by_element = family == Family::Element || family == Family::Check;
    step.args.emplace_back(by_element ? box.before_broadcast(arg_shape(step, arg))
                                      : Box::whole(arg_shape(step, arg)));
  }
  if (node.primitive == Constant) {
    node.shape = box.shape;
  } else if (node.primitive == Iota) {
    node.shape = {box.first[0] + box.shape[0]};
    step.made = Box::whole(node.shape);
  } else if (node.primitive == Primitive::View) {
    const Layout read = part_of({node.shape, node.strides, node.offset}, box);
    step.args[0] = box_read_by(read, arg_shape(step, 0));
  } else if (family == Family::Axes) {
    plan_axes(step);
  } else if (node.primitive == Dot) {
    plan_dot(step);
  } else if (node.primitive == Conv && node.groups == 1) {
    plan_convolution(step);
  } else if (node.primitive == Concat && element_count(result) > 0) {
    plan_concat(step);
  } else if (node.primitive == Pad) {
    plan_pad(step);
  } else if (info(node.primitive).reads == Reads::Indexed) {
    plan_indexing(step);
  } else if (family == Family::Matrix || node.primitive == Fft) {
    plan_batch(step, node.primitive == Fft ? 1 : 2, result);
  } else if (family == Family::Sequence) {
    plan_batch(step, result.size() - 1, result);
  } else if (family != Family::Element && family != Family::Check) {
    step.made = Box::whole(result);
  }
  return step;
}

void BodyCut::plan_axes(Step& step) const {
  Box part = step.made;
  for (const int64_t axis : step.node.axes) {
    const int64_t length = arg_shape(step, 0)[axis];
    if (step.node.primitive == Primitive::Reduce) {
      contract(part, axis, length);
    } else if (step.node.primitive == Primitive::Scan) {
      part.set(axis, 0, part.first[axis] + part.shape[axis]);
    } else {
      part.set(axis, 0, length);
    }
  }
  if (step.node.primitive == Primitive::Scan || step.node.primitive == Primitive::Argsort) {
    step.made = part;
  }
  step.args[0] = part;
}

void BodyCut::plan_dot(Step& step) const {
  const size_t last = step.made.shape.size() - 1;
  Box left = step.made;
  Box right = step.made;
  contract(left, last, arg_shape(step, 0)[last]);
  contract(right, last - 1, arg_shape(step, 0)[last]);
  step.args = {left, right};
}

void BodyCut::plan_convolution(Step& step) const {
  Node& node = step.node;
  Box& made = step.made;
  Box input = Box::whole(arg_shape(step, 0));
  Box weight = Box::whole(arg_shape(step, 1));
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
  step.args = {input, weight};
}

void BodyCut::plan_concat(Step& step) const {
  const int64_t axis = step.node.axis();
  int64_t begin = step.made.first[axis];
  for (size_t arg = 0; arg < step.args.size(); ++arg) {
    const int64_t length = arg_shape(step, arg)[axis];
    const int64_t first = std::max<int64_t>(begin, 0);
    Box part = step.made;
    part.set(axis, first, std::min(begin + step.made.shape[axis], length) - first);
    step.args[arg] = part.shape[axis] > 0 ? std::optional(part) : std::nullopt;
    begin -= length;
  }
}

void BodyCut::plan_pad(Step& step) const {
  Node& node = step.node;
  Box inner = step.made;
  for (size_t axis = 0; axis < inner.shape.size(); ++axis) {
    const int64_t length = arg_shape(step, 0)[axis];
    const int64_t size = step.made.shape[axis];
    const int64_t begin = step.made.first[axis] - node.low[axis];
    const int64_t first = std::clamp<int64_t>(begin, 0, length);
    inner.set(axis, first, std::clamp(begin + size, first, length) - first);
    node.low[axis] = std::clamp<int64_t>(-begin, 0, size);
    node.high[axis] = size - node.low[axis] - inner.shape[axis];
  }
  step.args[0] = inner;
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

void BodyCut::plan_indexing(Step& step) const {
  const Node& node = step.node;
  const bool gathers = node.primitive == Primitive::Gather;
  const size_t indexed_axes = node.args.size() - node.first_index();
  const Shape all_indexes = shape_of_indexes(*old_, node);
  Box indexes = Box::whole(all_indexes);
  for (size_t axis = 0; axis < all_indexes.size(); ++axis) {
    if (gathers) {
      indexes.set(axis, step.made.first[axis], step.made.shape[axis]);
    } else {
      contract(indexes, axis, all_indexes[axis]);
    }
  }

  const Shape& table = arg_shape(step, 0);
  Box source = joined(
      Box::whole({table.begin(), table.begin() + std::ssize(node.args) - node.first_index()}),
      step.made, gathers ? all_indexes.size() : indexed_axes);
  for (size_t axis = 0; axis < indexed_axes; ++axis) {
    const size_t arg = node.first_index() + axis;
    const Box part = indexes.before_broadcast(arg_shape(step, arg));
    step.args[arg] = part;
    const bool is_worth_it = table[axis] > kShortAxis || views_iota(*old_, node.args[arg]);
    if (gathers && is_worth_it && element_count(part.shape) > 0) {
      if (const auto range = index_range(node.args[arg], part);
          range && range->second < table[axis]) {
        source.set(axis, range->first, range->second - range->first + 1);
      }
    }
  }
  step.args[0] = source;
  if (gathers) {
    step.index_shifts.assign(source.first.begin(), source.first.begin() + indexed_axes);
  } else {
    step.args[1] = joined(indexes, source, indexed_axes).before_broadcast(arg_shape(step, 1));
    step.made = source;
  }
}

// The leading axes number separate problems, and the last `own_axes` are needed whole.
void BodyCut::plan_batch(Step& step, size_t own_axes, const Shape& result) const {
  const size_t batch_axes = result.size() - own_axes;
  Box batch = step.made;
  batch.first.resize(batch_axes);
  batch.shape.resize(batch_axes);
  step.made = joined(batch, Box::whole(result), batch_axes);
  for (size_t arg = 0; arg < step.args.size(); ++arg) {
    step.args[arg] = joined(batch, Box::whole(arg_shape(step, arg)), batch_axes);
  }
}

Layout BodyCut::moved_view(const Step& step) const {
  const Node& node = step.node;
  const Shape& source = arg_shape(step, 0);
  return read_within(part_of({node.shape, node.strides, node.offset}, step.made), source,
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
    if (const std::optional<Box>& box = needed_[slot]; box && !steps_.contains(slot)) {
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

  for (const auto& [slot, step] : steps_) {
    Node node = step.node;
    if (node.primitive == Primitive::View) {
      made[slot] = {add_view(body, made.at(node.args[0]).slot, moved_view(step)), step.made};
      continue;
    }
    node.args.clear();
    for (size_t arg = 0; arg < step.args.size(); ++arg) {
      if (const std::optional<Box>& part = step.args[arg]) {
        node.args.push_back(take(step.node.args[arg], *part));
      }
    }
    for (size_t axis = 0; axis < step.index_shifts.size(); ++axis) {
      if (const int64_t shift = step.index_shifts[axis]; shift != 0) {
        int& index = node.args[1 + axis];
        const int amount = body.add({.primitive = Primitive::Constant,
                                     .dtype = body.type(index).dtype,
                                     .value = static_cast<double>(shift),
                                     .integer = shift});
        index = body.add({.primitive = Primitive::Sub, .args = {index, amount}});
      }
    }
    made[slot] = {body.add(std::move(node)), step.made};
  }
  for (const auto& [slot, box] : wanted_) {
    body.add_output(take(slot, box));
  }
  return body;
}

bool BodyCut::fits_in_place() const {
  for (const auto& [slot, step] : steps_) {
    const std::vector<int>& args = step.node.args;
    for (size_t arg = 0; arg < args.size() && step.node.primitive != Primitive::View; ++arg) {
      if (!step.args[arg] || step.args[arg] != part(args[arg])) {
        return false;
      }
    }
    // Row numbers are shifted by viewing others, which no other reader must see.
    for (size_t axis = 0; axis < step.index_shifts.size(); ++axis) {
      const int index = args[1 + axis];
      if (step.index_shifts[axis] != 0 &&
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
  for (const auto& [slot, step] : steps_) {
    for (size_t axis = 0; axis < step.index_shifts.size(); ++axis) {
      shifts[step.node.args[1 + axis]] += step.index_shifts[axis];
    }
  }
  Body body(inputs);
  body.flush_denormals = old_->flush_denormals;
  for (int slot = old_->input_count(); slot < old_->slot_count(); ++slot) {
    const auto step = steps_.find(slot);
    if (step == steps_.end()) {
      const TensorType type = type_of(slot);
      body.add({.primitive = Primitive::Constant, .dtype = type.dtype, .shape = type.shape});
      continue;
    }
    Node node = step->second.node;
    if (node.primitive == Primitive::View) {
      const Layout view = moved_view(step->second);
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
