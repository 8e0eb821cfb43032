#include "replay/node_builder.h"

#include <numeric>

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
  const int least = body_.add(
      {.primitive = Primitive::Reduce, .args = {slot}, .axes = axes, .combine = Combine::Min});
  return apply(Primitive::View, {least});
}

SlotChange shifted_by(double amount) {
  return [=](NodeBuilder& nodes, int slot) {
    return nodes.with_constant(Primitive::Add, slot, amount);
  };
}

SlotChange clamped_to(double low, double high) {
  return [=](NodeBuilder& nodes, int slot) {
    return nodes.with_constant(Primitive::Min, nodes.with_constant(Primitive::Max, slot, low),
                               high);
  };
}

}  // namespace nanhunt
