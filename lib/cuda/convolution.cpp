// A convolution and its gradients, as products with the matrix of the input's windows.
#include <algorithm>
#include <numeric>

#include "cuda/primitives.h"

namespace nanhunt::cuda {
namespace {

// The windows of so many rows of the batch are unfolded at once as fit in this share of the memory.
constexpr int64_t kShareOfMemory = 32;

class Convolution {
 public:
  Convolution(Work& work, const Node& node, Shape input, Shape weight, Shape output)
      : work_(work),
        node_(node),
        input_(std::move(input)),
        weight_(std::move(weight)),
        output_(std::move(output)),
        filters_(weight_[0] / node.groups),
        taps_(element_count(weight_) / weight_[0]),
        places_(element_count(output_) / (output_[0] * output_[1])) {}

  Formula forward(Factors factors) {
    const Formula weights = as_matrices(factors.right);
    return joined(output_, [&](int64_t first, int64_t rows) {
      const Tensor product = times(weights, windows(factors.left, first, rows));
      Shape shape = with_rows(output_, rows);
      std::swap(shape[0], shape[1]);
      return channels_and_rows_swapped(Formula(product.with_layout(Layout::row_major(shape))));
    });
  }

  Formula input_gradient(Factors factors) {
    const Formula weights = as_matrices(factors.right).reordered({0, 2, 1});
    return joined(input_, [&](int64_t first, int64_t rows) {
      const Tensor product = times(weights, gradients(factors.left, first, rows));
      const Layout places = window_places(rows);
      const Formula terms(product.with_layout(Layout::row_major(places.shape)));
      Formula padded = fold(work_, terms, places, padded_shape(rows));
      Layout inside = Layout::row_major(padded.shape());
      for (int64_t axis = 2; axis < std::ssize(input_); ++axis) {
        inside = sliced(std::move(inside), axis, node_.low[axis - 2], input_[axis]);
      }
      return work_.view(padded, inside);
    });
  }

  Formula weight_gradient(Factors factors) {
    Formula total;
    for_each_part([&](int64_t first, int64_t rows) {
      const Formula part(times(gradients(factors.left, first, rows),
                               windows(factors.right, first, rows).reordered({0, 2, 1})));
      total = first == 0
                  ? part
                  : Formula(work_.packed(work_.apply(Primitive::Add, part.dtype(), {total, part})));
    });
    return work_.reshaped(total, weight_);
  }

 private:
  static Shape with_rows(Shape shape, int64_t rows) {
    shape[0] = rows;
    return shape;
  }

  static Formula channels_and_rows_swapped(const Formula& formula) {
    Shape order(formula.shape().size());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order[0], order[1]);
    return formula.reordered(order);
  }

  // Calls visit(first row, rows).
  template <typename Visit>
  void for_each_part(Visit&& visit) const {
    const int64_t row_bytes = node_.groups * taps_ * places_ * int64_t{sizeof(float)};
    const int64_t most = std::max<int64_t>(work_.gpu.memory() / kShareOfMemory / row_bytes, 1);
    for (int64_t first = 0; first < input_[0]; first += most) {
      visit(first, std::min(most, input_[0] - first));
    }
  }

  template <typename Compute>
  Formula joined(const Shape& shape, Compute&& compute) {
    std::vector<Formula> parts;
    for_each_part([&](int64_t first, int64_t rows) { parts.push_back(compute(first, rows)); });
    return parts.size() == 1 ? parts[0] : concat(work_, parts, 0, shape);
  }

  Tensor times(const Formula& left, const Formula& right) {
    return multiply(work_, {left, right}, node_.tf32);
  }

  Formula rows_of(Formula& all, int64_t first, int64_t rows) {
    return work_.view(all, sliced(Layout::row_major(all.shape()), 0, first, rows));
  }

  Shape padded_shape(int64_t rows) const {
    Shape shape = with_rows(input_, rows);
    for (size_t axis = 2; axis < shape.size(); ++axis) {
      shape[axis] += node_.low[axis - 2] + node_.high[axis - 2];
    }
    return shape;
  }

  // [channels, taps..., rows, places...] in the padded input.
  Layout window_places(int64_t rows) const {
    const Shape strides = row_major_strides(padded_shape(rows));
    Layout places{{input_[1]}, {strides[1]}};
    for (size_t axis = 2; axis < input_.size(); ++axis) {
      places.shape.push_back(weight_[axis]);
      places.strides.push_back(strides[axis] * node_.dilations[axis - 2]);
    }
    places.shape.push_back(rows);
    places.strides.push_back(strides[0]);
    for (size_t axis = 2; axis < input_.size(); ++axis) {
      places.shape.push_back(output_[axis]);
      places.strides.push_back(strides[axis] * node_.strides[axis - 2]);
    }
    return places;
  }

  // [groups, filters, taps]
  Formula as_matrices(const Formula& weights) {
    return Formula(work_.stored(work_.reshaped(weights, {node_.groups, filters_, taps_})));
  }

  // [groups, taps, rows × places]
  Formula windows(Formula& input, int64_t first, int64_t rows) {
    Shape low = {0, 0};
    low.insert(low.end(), node_.low.begin(), node_.low.end());
    Formula padded = pad(work_, rows_of(input, first, rows), constant(input.dtype(), 0, {}), low,
                         padded_shape(rows));
    const Tensor unfolded = work_.packed(work_.view(padded, window_places(rows)));
    return Formula(unfolded.with_layout(Layout::row_major({node_.groups, taps_, rows * places_})));
  }

  // [groups, filters, rows × places]
  Formula gradients(Formula& gradient, int64_t first, int64_t rows) {
    return work_.reshaped(channels_and_rows_swapped(rows_of(gradient, first, rows)),
                          {node_.groups, filters_, rows * places_});
  }

  Work& work_;
  const Node& node_;
  Shape input_;
  Shape weight_;
  Shape output_;
  int64_t filters_;  // In one group.
  int64_t taps_;     // Of one filter, over all its channels.
  int64_t places_;   // Of one channel of the output.
};

}  // namespace

Formula convolve(Work& work, const Node& node, const Formula& first, const Formula& second,
                 const Shape& shape) {
  if (first.size() == 0 || second.size() == 0) {
    return constant(first.dtype(), 0, shape);
  }
  const Factors factors = factors_of(work, first, second);
  Formula result;
  if (node.primitive == Primitive::Conv) {
    result = Convolution(work, node, first.shape(), second.shape(), shape).forward(factors);
  } else if (node.primitive == Primitive::ConvInputGrad) {
    result = Convolution(work, node, shape, second.shape(), first.shape()).input_gradient(factors);
  } else {
    result = Convolution(work, node, second.shape(), shape, first.shape()).weight_gradient(factors);
  }
  return work.converted(result, first.dtype());
}

}  // namespace nanhunt::cuda
