#include "blame/masked_products.h"

#include "blame/combine_masks.h"
#include "blame/zeros.h"

namespace nanhunt {
namespace {

// Maps each element of an argument to the index that the product sums over.
std::optional<Layout> summed_index(const Node& node, const Shape& shape, size_t arg) {
  Layout layout{shape, Shape(shape.size(), 0), 0};
  if (node.primitive == Primitive::ConvWeightGrad) {
    layout.strides[0] = 1;
    return layout;
  }
  if (node.primitive != Primitive::Dot) {
    return std::nullopt;
  }
  const size_t summed = shape.size() - (arg == 0 ? 1 : 2);
  layout.strides[summed] = 1;
  int64_t stride = shape[summed];
  for (size_t axis = shape.size() - 2; axis-- > 0;) {
    layout.strides[axis] = stride;
    stride *= shape[axis];
  }
  return layout;
}

Mask both(const Mask& first, Mask second) {
  return combined(std::move(second), first,
                  [](uint8_t one, uint8_t other) -> uint8_t { return std::min(one, other) != 0; });
}

}  // namespace

std::optional<MaskedProduct> find_masked_product(BodyValues& values, int slot, const Mask& marks,
                                                 const GradientFlow& flow) {
  const Trace& trace = values.replay().trace();
  const int op = values.op();
  const Node& node = values.body().node(slot);
  const bool backward = trace.site(op).phase == Phase::Backward;
  const bool masks = trace.site(op).phase <= Phase::Forward && is_plain_product(trace, op);
  if (!(node.primitive == Primitive::Mul && (backward || masks)) &&
      !(node.primitive == Primitive::Div && backward)) {
    return std::nullopt;
  }
  for (size_t arg = 0; arg < (node.primitive == Primitive::Mul ? 2 : 1); ++arg) {
    const int factor = node.args[arg];
    const bool eligible = backward ? flow.slots(op, values.body())[factor]
                                   : operand_behind(values.body(), factor) != kNone;
    if (!eligible) {
      continue;
    }
    Mask times_zero = both(marks, zero_elements(values.aligned_arg(slot, arg)));
    if (!any(times_zero)) {
      continue;
    }
    int selection = kNone;
    if (backward) {
      selection = selection_behind(values.replay(), flow, values.place(factor),
                                   Dependence(values, slot, arg).backward(times_zero));
    } else if (is_mask(values, factor)) {
      selection = op;
    }
    if (selection != kNone) {
      return MaskedProduct{values.place(slot), std::move(times_zero), selection};
    }
  }
  return std::nullopt;
}

std::optional<MaskedProduct> find_masked_terms(BodyValues& values, int slot, size_t arg,
                                               const Mask& arg_marks, const GradientFlow& flow) {
  const Body& body = values.body();
  const Node& node = body.node(slot);
  const auto own_index = summed_index(node, body.type(node.args[arg]).shape, arg);
  if (!own_index || !any(arg_marks)) {
    return std::nullopt;
  }
  const int factor = node.args[1 - arg];
  const auto factor_index = summed_index(node, body.type(factor).shape, 1 - arg);
  const Trace& trace = values.replay().trace();
  const bool masks = trace.site(values.op()).phase <= Phase::Forward &&
                     operand_behind(body, factor) != kNone && is_mask(values, factor);
  if (!factor_index || !(masks || flow.slots(values.op(), body)[factor])) {
    return std::nullopt;
  }
  Mask nonzero = zero_elements(values.at(factor));
  for (uint8_t& mark : nonzero) {
    mark ^= 1;
  }
  Mask all_zero(std::max(arg_marks.size(), nonzero.size()));
  merge_through(*factor_index, nonzero, all_zero);
  for (uint8_t& mark : all_zero) {
    mark ^= 1;
  }
  Mask times_zero = both(arg_marks, read_through(*own_index, all_zero));
  if (!any(times_zero)) {
    return std::nullopt;
  }
  if (masks) {
    return MaskedProduct{values.place(node.args[arg]), std::move(times_zero), values.op()};
  }
  Mask masked_indexes(all_zero.size());
  merge_through(*own_index, times_zero, masked_indexes);
  const int selection = selection_behind(values.replay(), flow, values.place(factor),
                                         read_through(*factor_index, masked_indexes));
  if (selection == kNone) {
    return std::nullopt;
  }
  return MaskedProduct{values.place(node.args[arg]), std::move(times_zero), selection};
}

}  // namespace nanhunt
