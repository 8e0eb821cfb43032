#include "kernels/functors.h"
#include "reference/evaluation.h"

namespace nanhunt::reference {
namespace {

template <typename Wide>
void dot(const Evaluation& eval) {
  const Shape& shape = eval.result.shape();
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back();
  const int64_t depth = eval.args[0].shape().back();
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    const int64_t row = i / columns;
    const int64_t batch = row / rows;
    Wide sum{};
    for (int64_t k = 0; k < depth; ++k) {
      const auto left = eval.read<Wide>(eval.args[0], row * depth + k);
      const auto right = eval.read<Wide>(eval.args[1], (batch * depth + k) * columns + i % columns);
      sum = functors::Add{}(sum, functors::Mul{}(left, right));
    }
    eval.write(i, sum);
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

void convolve(const Evaluation& eval) {
  const Shape& first = eval.args[0].shape();
  const Shape& second = eval.args[1].shape();
  const Shape& result = eval.result.shape();
  std::vector<double> sums(eval.result.size());
  const auto add = [&](int64_t to, int64_t from_first, int64_t from_second) {
    sums[to] +=
        eval.read<double>(eval.args[0], from_first) * eval.read<double>(eval.args[1], from_second);
  };
  if (eval.node.primitive == Primitive::Conv) {
    for_each_term(eval.node, first, second, result,
                  [&](int64_t in, int64_t weight, int64_t out) { add(out, in, weight); });
  } else if (eval.node.primitive == Primitive::ConvInputGrad) {
    for_each_term(eval.node, result, second, first,
                  [&](int64_t in, int64_t weight, int64_t out) { add(in, out, weight); });
  } else {
    for_each_term(eval.node, second, result, first,
                  [&](int64_t in, int64_t weight, int64_t out) { add(weight, out, in); });
  }
  for (int64_t i = 0; i < eval.result.size(); ++i) {
    eval.write(i, sums[i]);
  }
}

}  // namespace

void run_product(const Evaluation& eval) {
  if (eval.node.primitive != Primitive::Dot) {
    convolve(eval);
  } else if (is_float(eval.result.dtype)) {
    dot<double>(eval);
  } else if (is_complex(eval.result.dtype)) {
    dot<std::complex<double>>(eval);
  } else {
    dot<int64_t>(eval);
  }
}

}  // namespace nanhunt::reference
