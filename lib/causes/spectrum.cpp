#include "causes/spectrum.h"

#include <algorithm>

namespace nanhunt {

std::vector<std::vector<double>> spectra_of(Backend& backend, const Tensor& matrices,
                                            Primitive decomposition) {
  Body body({matrices.type()});
  const DType wide = is_complex(matrices.dtype) ? DType::Complex128 : DType::Float64;
  const int converted = body.add({.primitive = Primitive::Convert, .args = {0}, .dtype = wide});
  const int packed = body.add({.primitive = decomposition, .args = {converted}});
  const Tensor input = backend.evaluate(body, converted, std::span(&matrices, 1));
  const Tensor factors = backend.evaluate(body, packed, std::span(&input, 1));

  // The values are the last row of each packed result.
  const int64_t width = factors.shape().back();
  const int64_t size = width * factors.shape()[factors.shape().size() - 2];
  const std::vector<double> all = factors.values();
  std::vector<std::vector<double>> spectra;
  for (int64_t end = size; size > 0 && end <= std::ssize(all); end += size) {
    std::vector<double>& values =
        spectra.emplace_back(all.begin() + end - width, all.begin() + end);
    if (decomposition == Primitive::Svd) {
      std::ranges::reverse(values);
    }
  }
  return spectra;
}

Event event_at_matrices(const RuleContext& context, const Place& place,
                        const std::vector<int64_t>& chosen) {
  const Shape& shape = context.replay.body(place.op)->type(place.slot).shape;
  const int64_t size = shape[shape.size() - 1] * shape[shape.size() - 2];
  Event event{Event::Kind::Birth, place, kNone, Mask(element_count(shape))};
  for (const int64_t matrix : chosen) {
    std::fill_n(event.marks.begin() + matrix * size, size, 1);
  }
  return event;
}

int matrix_operand(const Body& body, const Node& node) {
  const bool is_sole = body.input_count() == 1 && body.type(0) == body.type(node.args[0]);
  return is_sole ? 0 : operand_behind(body, node.args[0]);
}

int find_slot(const Body* body, const NodeTest& test) {
  for (int slot = body == nullptr ? 0 : body->input_count();
       body != nullptr && slot < body->slot_count(); ++slot) {
    if (test(body->node(slot))) {
      return slot;
    }
  }
  return kNone;
}

}  // namespace nanhunt
