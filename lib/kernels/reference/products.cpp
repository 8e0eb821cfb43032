#include "kernels/functors.h"
#include "kernels/reference/call.h"

namespace nanhunt::reference {
namespace {

template <typename Wide>
void dot(const Call& call) {
  const Shape& shape = call.result.shape();
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const int64_t depth = call.args[0].shape().back();
  for (int64_t i = 0; i < call.result.size(); ++i) {
    const int64_t row = i / columns;
    const int64_t batch = row / rows;
    Wide sum{};
    for (int64_t k = 0; k < depth; ++k) {
      const auto left = call.read<Wide>(call.args[0], row * depth + k);
      const auto right = call.read<Wide>(call.args[1], (batch * depth + k) * columns + i % columns);
      sum = functors::Add{}(sum, functors::Mul{}(left, right));
    }
    call.write(i, sum);
  }
}

// Calls visit(input position, weight position, output position) for each term of a convolution.
template <typename Visit>
void for_each_term(const Node& node, const Shape& input, const Shape& weight, const Shape& output,
                   Visit&& visit) {
  const Shape filter(weight.begin() + 1, weight.end());
  for (int64_t out = 0; out < element_count(output); ++out) {
    const Shape at = unravel(out, output);
    const int64_t group = at[1] / (weight[0] / node.groups);
    for (int64_t term = 0; term < element_count(filter); ++term) {
      const Shape tap = unravel(term, filter);
      Shape from = {at[0], group * weight[1] + tap[0]};
      bool inside = true;
      for (size_t axis = 0; axis < node.strides.size(); ++axis) {
        from.push_back(at[axis + 2] * node.strides[axis] + tap[axis + 1] * node.dilations[axis] -
                       node.low[axis]);
        inside = inside && from.back() >= 0 && from.back() < input[axis + 2];
      }
      if (inside) {
        visit(ravel(from, input), at[1] * element_count(filter) + term, out);
      }
    }
  }
}

void convolve(const Call& call) {
  const Shape& first = call.args[0].shape();
  const Shape& second = call.args[1].shape();
  const Shape& result = call.result.shape();
  std::vector<double> sums(call.result.size());
  const auto add = [&](int64_t to, int64_t from_first, int64_t from_second) {
    sums[to] +=
        call.read<double>(call.args[0], from_first) * call.read<double>(call.args[1], from_second);
  };
  if (call.node.primitive == Primitive::Conv) {
    for_each_term(call.node, first, second, result,
                  [&](int64_t in, int64_t weight, int64_t out) { add(out, in, weight); });
  } else if (call.node.primitive == Primitive::ConvInputGrad) {
    for_each_term(call.node, result, second, first,
                  [&](int64_t in, int64_t weight, int64_t out) { add(in, out, weight); });
  } else {
    for_each_term(call.node, second, result, first,
                  [&](int64_t in, int64_t weight, int64_t out) { add(weight, out, in); });
  }
  for (int64_t i = 0; i < call.result.size(); ++i) {
    call.write(i, sums[i]);
  }
}

}  // namespace

void run_product(const Call& call) {
  if (call.node.primitive != Primitive::Dot) {
    convolve(call);
  } else if (is_float(call.result.dtype)) {
    dot<double>(call);
  } else if (is_complex(call.result.dtype)) {
    dot<std::complex<double>>(call);
  } else {
    dot<int64_t>(call);
  }
}

}  // namespace nanhunt::reference
