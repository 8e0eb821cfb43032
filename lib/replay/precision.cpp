#include "replay/precision.h"

#include <algorithm>

namespace nanhunt {
namespace {

DType at_least(DType own, DType floor) {
  if (own == DType::Complex64 && floor == DType::Float64) {
    return DType::Complex128;
  }
  return is_float(own) && info(own).bytes < info(floor).bytes ? floor : own;
}

}  // namespace

Body widened(const Body& body, DType dtype) {
  if (std::ranges::count(body.nodes(), Primitive::Bitcast, &Node::primitive) > 0) {
    return body;
  }
  std::vector<TensorType> inputs;
  inputs.reserve(body.input_count());
  for (int slot = 0; slot < body.input_count(); ++slot) {
    inputs.push_back({at_least(body.type(slot).dtype, dtype), body.type(slot).shape});
  }
  Body wide(inputs);
  wide.flush_denormals = body.flush_denormals;
  for (Node node : body.nodes()) {
    node.dtype = at_least(node.dtype, dtype);
    node.tf32 = false;
    wide.add(std::move(node));
  }
  for (const int slot : body.outputs()) {
    wide.add_output(slot);
  }
  return wide;
}

void widen(Trace& trace, DType dtype) {
  for (Body& body : trace.bodies) {
    body = widened(body, dtype);
  }
  std::erase_if(trace.stored, [&](const auto& entry) {
    return trace.is_leaf(entry.first) || !trace.site(trace.producer(entry.first)).is_stored();
  });
  for (Result& result : trace.all_results) {
    result.recorded.reset();
  }
  for (Region& region : trace.regions) {
    region.results.clear();
  }
}

}  // namespace nanhunt
