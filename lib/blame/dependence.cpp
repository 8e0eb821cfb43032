#include "blame/dependence.h"

#include <numeric>

#include "blame/combine_masks.h"
#include "blame/indexing.h"
#include "blame/masks.h"

namespace nanhunt {
namespace {

Shape first_axes(size_t count) {
  Shape axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Shape all_axes_but(const Shape& shape, int64_t left_out) {
  Shape axes = first_axes(shape.size());
  std::erase(axes, left_out);
  return axes;
}

// Maps each element to the row-major number of its coordinates on `axes`.
Layout numbering_by(const Shape& shape, const Shape& axes) {
  Layout layout{shape, Shape(shape.size(), 0), 0};
  int64_t stride = 1;
  for (size_t i = axes.size(); i-- > 0;) {
    layout.strides[axes[i]] = stride;
    stride *= shape[axes[i]];
  }
  return layout;
}

// Where `part` lies in `whole` if it starts at `corner`.
Layout box_in(const Shape& whole, const Shape& part, const Shape& corner) {
  const Shape strides = row_major_strides(whole);
  return {part, strides,
          std::inner_product(corner.begin(), corner.end(), strides.begin(), int64_t{0})};
}

Layout broadcast(const Shape& from, const Shape& to) {
  return Layout::row_major(from).broadcast_to(to);
}

Shape concat_corner(const Body& body, const Node& node, size_t arg) {
  Shape corner(body.type(node.args[0]).shape.size(), 0);
  for (size_t earlier = 0; earlier < arg; ++earlier) {
    corner[node.axis()] += body.type(node.args[earlier]).shape[node.axis()];
  }
  return corner;
}

}  // namespace

bool Dependence::Map::is_identity(int64_t target_size) const {
  return !listed && affine.offset == 0 && affine.size() == target_size && affine.is_row_major();
}

Mask Dependence::Map::read(const Mask& target) const {
  if (!listed) {
    return read_through(affine, target);
  }
  Mask marks(listed->size());
  for (size_t i = 0; i < marks.size(); ++i) {
    marks[i] = (*listed)[i] < 0 ? 0 : target[(*listed)[i]];
  }
  return marks;
}

Mask Dependence::Map::spread(const Mask& marks, int64_t target_size) const {
  Mask target(target_size);
  if (!listed) {
    merge_through(affine, marks, target);
    return target;
  }
  for (size_t i = 0; i < marks.size(); ++i) {
    if ((*listed)[i] >= 0) {
      target[(*listed)[i]] |= marks[i];
    }
  }
  return target;
}

Dependence::Dependence(BodyValues& values, int slot, size_t arg, bool chosen_only)
    : result_shape_(values.body().type(slot).shape),
      arg_shape_(values.body().type(values.body().node(slot).args[arg]).shape) {
  const Node& node = values.body().node(slot);
  const Map whole_result{Layout::row_major(result_shape_)};
  const Map whole_arg{Layout::row_major(arg_shape_)};
  const auto rank = static_cast<int64_t>(result_shape_.size());
  const auto group_alike = [&](const Shape& axes) {
    set_groups(result_shape_, axes, arg_shape_, axes);
  };
  const auto broadcast_arg = [&] {
    if (element_count(arg_shape_) != element_count(result_shape_)) {
      set_pairs(whole_result, {broadcast(arg_shape_, result_shape_)});
    }
  };
  values.replay().charge(element_count(result_shape_) + element_count(arg_shape_));

  using enum Reads;
  switch (info(node.primitive).reads) {
    case Nothing:
    case Same:
      broadcast_arg();
      break;
    case Chosen:
      broadcast_arg();
      if (arg > 0 && chosen_only) {
        gate_ = zero_elements(values.aligned_arg(slot, 0));
        open_gate_ = arg == 1 ? 0 : 1;
      }
      break;
    case Strided:
      set_pairs(whole_result, {{node.shape, node.strides, node.offset}});
      break;
    case Folded:
      set_pairs({{arg_shape_, node.strides, node.offset}}, whole_arg);
      break;
    case Bytes: {
      const int64_t results = element_count(result_shape_);
      const int64_t args = element_count(arg_shape_);
      const int64_t groups = std::max<int64_t>(std::min(results, args), 1);
      set_groups({groups, results / groups}, {0}, {groups, args / groups}, {0});
      break;
    }
    case Joined:
      set_pairs({box_in(result_shape_, arg_shape_, concat_corner(values.body(), node, arg))},
                whole_arg);
      break;
    case Padded: {
      const Layout inner = box_in(result_shape_, values.body().type(node.args[0]).shape, node.low);
      if (arg == 0) {
        set_pairs({inner}, whole_arg);
      } else {
        broadcast_arg();
        gate_.assign(element_count(result_shape_), 1);
        for_each_position(inner, [&](int64_t at) { gate_[at] = 0; });
      }
      break;
    }
    case Indexed:
      set_indexing(values, slot, arg);
      break;
    case Found: {
      const Mask is_false = zero_elements(values.arg(slot, 0));
      Map sources{{}, std::vector<int64_t>(element_count(result_shape_), -1)};
      for (size_t i = 0, next = 0; i < is_false.size() && next < sources.listed->size(); ++i) {
        if (is_false[i] == 0) {
          (*sources.listed)[next++] = static_cast<int64_t>(i);
        }
      }
      set_pairs(whole_result, std::move(sources));
      break;
    }
    case Reduced:
      set_pairs({broadcast(result_shape_, arg_shape_)}, whole_arg);
      break;
    case Prefix:
      form_ = Form::Prefix;
      axis_ = node.axis();
      break;
    case Axis:
      group_alike(all_axes_but(result_shape_, node.axis()));
      break;
    case RowOrColumn:
      group_alike(all_axes_but(result_shape_, arg == 0 ? rank - 1 : rank - 2));
      break;
    case Window:
      set_convolution(node, arg);
      break;
    case Sample:
      group_alike({0});
      break;
    case LastAxis:
      group_alike(first_axes(rank - 1));
      break;
    case Matrix:
      group_alike(first_axes(rank - 2));
      break;
  }
}

void Dependence::set_pairs(Map to_result, Map to_arg) {
  const bool reshapes = to_result.is_identity(element_count(result_shape_)) &&
                        to_arg.is_identity(element_count(arg_shape_));
  form_ = reshapes ? Form::Same : Form::Pairs;
  result_map_ = std::move(to_result);
  arg_map_ = std::move(to_arg);
}

void Dependence::set_groups(const Shape& result, const Shape& result_axes, const Shape& arg,
                            const Shape& arg_axes) {
  form_ = Form::Groups;
  result_map_ = {numbering_by(result, result_axes)};
  arg_map_ = {numbering_by(arg, arg_axes)};
  group_count_ = 1;
  for (const int64_t axis : result_axes) {
    group_count_ *= result[axis];
  }
}

void Dependence::set_indexing(BodyValues& values, int slot, size_t arg) {
  const Node& node = values.body().node(slot);
  const bool gathers = node.primitive == Primitive::Gather;
  const auto index_layout = [&](const Shape& indexed_shape) {
    const size_t index_count = node.args.size() - node.first_index();
    Shape padded = arg_shape_;
    padded.resize(padded.size() + values.body().type(node.args[0]).shape.size() - index_count, 1);
    return broadcast(padded, indexed_shape);
  };
  if (gathers && arg > 0) {
    set_pairs({Layout::row_major(result_shape_)}, {index_layout(result_shape_)});
    return;
  }
  IndexedPositions indexed = indexed_positions(values, slot);
  if (gathers) {
    set_pairs({Layout::row_major(result_shape_)}, {{}, std::move(indexed.positions)});
  } else if (arg > 0) {
    const Layout source =
        arg == 1 ? broadcast(arg_shape_, indexed.shape) : index_layout(indexed.shape);
    set_pairs({{}, std::move(indexed.positions)}, {source});
  } else if (node.combine == Combine::Set) {
    gate_.assign(element_count(result_shape_), 1);
    for (const int64_t position : indexed.positions) {
      if (position >= 0) {
        gate_[position] = 0;
      }
    }
  }
}

void Dependence::set_convolution(const Node& node, size_t arg) {
  // Activations as [sample, group, channel, rest] and weights as [group, out, in, rest].
  const auto split = [&](const Shape& shape, bool is_weight) -> Shape {
    const int64_t rest = element_count({shape.begin() + 2, shape.end()});
    if (is_weight) {
      return {node.groups, shape[0] / node.groups, shape[1], rest};
    }
    return {shape[0], node.groups, shape[1] / node.groups, rest};
  };
  if (node.primitive == Primitive::ConvWeightGrad) {
    set_groups(split(result_shape_, true), {0, arg == 0 ? 1 : 2}, split(arg_shape_, false), {1, 2});
  } else if (arg == 0) {
    set_groups(split(result_shape_, false), {0, 1}, split(arg_shape_, false), {0, 1});
  } else {
    const int64_t channel = node.primitive == Primitive::Conv ? 1 : 2;
    set_groups(split(result_shape_, false), {1, 2}, split(arg_shape_, true), {0, channel});
  }
}

// Moves marks from one side to the other, which has `size` elements.
Mask Dependence::carry(const Map& from, const Map& to, const Mask& marks, int64_t size) const {
  if (form_ == Form::Groups) {
    return to.read(from.spread(marks, group_count_));
  }
  if (form_ != Form::Pairs) {
    return marks;
  }
  if (from.is_identity(std::ssize(marks))) {
    return to.spread(marks, size);
  }
  return to.is_identity(size) ? from.read(marks) : to.spread(from.read(marks), size);
}

void Dependence::run_along_axis(Mask& marks, bool reverse) const {
  if (form_ != Form::Prefix || marks.empty()) {
    return;
  }
  const int64_t stride = row_major_strides(result_shape_)[axis_];
  const int64_t span = stride * result_shape_[axis_];
  for (int64_t start = 0; start < std::ssize(marks); start += span) {
    for (int64_t i = stride; i < span; ++i) {
      const int64_t at = start + (reverse ? span - 1 - i : i);
      marks[at] |= marks[reverse ? at + stride : at - stride];
    }
  }
}

void Dependence::apply_gate(Mask& result_marks) const {
  if (!gate_.empty()) {
    result_marks = combined(std::move(result_marks), gate_,
                            [open = open_gate_](uint8_t mark, uint8_t gate) -> uint8_t {
                              return gate == open ? mark : 0;
                            });
  }
}

Mask Dependence::forward(const Mask& arg_marks) const {
  Mask marks = carry(arg_map_, result_map_, arg_marks, element_count(result_shape_));
  run_along_axis(marks, false);
  apply_gate(marks);
  return marks;
}

Mask Dependence::backward(Mask result_marks) const {
  apply_gate(result_marks);
  run_along_axis(result_marks, true);
  if (form_ == Form::Same) {
    return result_marks;
  }
  return carry(result_map_, arg_map_, result_marks, element_count(arg_shape_));
}

}  // namespace nanhunt
