#include "replay/node_builder.h"

#include <cmath>
#include <numeric>

#include "tensor/error.h"

namespace nanhunt {

int NodeBuilder::apply(Primitive primitive, std::vector<int> args) {
  return body_.add({.primitive = primitive, .args = std::move(args)});
}

int NodeBuilder::constant(int like, double value) {
  return body_.add({.primitive = Primitive::Constant, .dtype = type(like).dtype, .value = value});
}

int NodeBuilder::with_constant(Primitive primitive, int slot, double value) {
  return apply(primitive, {slot, constant(slot, value)});
}

int NodeBuilder::convert(int slot, DType dtype) {
  if (type(slot).dtype == dtype) {
    return slot;
  }
  return body_.add({.primitive = Primitive::Convert, .args = {slot}, .dtype = dtype});
}

int NodeBuilder::zeros_like(int slot) {
  return body_.add(
      {.primitive = Primitive::Constant, .dtype = type(slot).dtype, .shape = type(slot).shape});
}

int NodeBuilder::reshape(int slot, const Shape& shape) {
  if (type(slot).shape == shape) {
    return slot;
  }
  require(element_count(type(slot).shape) == element_count(shape), "the sizes differ");
  return body_.add({.primitive = Primitive::View,
                    .args = {slot},
                    .shape = shape,
                    .strides = row_major_strides(shape)});
}

int NodeBuilder::reduce(int slot, Combine combine, const Shape& axes) {
  return body_.add(
      {.primitive = Primitive::Reduce, .args = {slot}, .axes = axes, .combine = combine});
}

int NodeBuilder::iota(int64_t size) {
  return body_.add({.primitive = Primitive::Iota, .dtype = DType::Int64, .shape = {size}});
}

int NodeBuilder::column_numbers(int like) {
  return convert(iota(type(like).shape.back()), type(like).dtype);
}

int NodeBuilder::identity(int like) {
  const Shape shape = type(like).shape;
  const int64_t height = shape[shape.size() - 2];
  const int rows = body_.add({.primitive = Primitive::View,
                              .args = {iota(height)},
                              .shape = {height, 1},
                              .strides = {1, 1}});
  const int diagonal = apply(Primitive::Eq, {rows, iota(shape.back())});
  return convert(diagonal, type(like).dtype);
}

int NodeBuilder::all(int slot) {
  Shape axes(type(slot).shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  return apply(Primitive::View, {reduce(slot, Combine::Min, axes)});
}

SlotChange shifted_by(double amount) {
  return [=](NodeBuilder& nodes, int slot) {
    return nodes.with_constant(Primitive::Add, slot, amount);
  };
}

SlotChange clamped_to(double low, double high) {
  return [=](NodeBuilder& nodes, int slot) {
    const int raised = std::isinf(low) ? slot : nodes.with_constant(Primitive::Max, slot, low);
    return std::isinf(high) ? raised : nodes.with_constant(Primitive::Min, raised, high);
  };
}

}  // namespace nanhunt
