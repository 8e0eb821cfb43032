// A convolution and its gradients, as products with the matrix of the input's windows.
#include <algorithm>
#include <numeric>

#include "cuda/primitives.h"

namespace nanhunt::cuda {
namespace {

// The batch is unfolded in parts, each of at most 1/32 of the device's memory.
constexpr int64_t kShareOfMemory = 32;

class Convolution {
 public:
  Convolution(KernelQueue& queue, const Node& node, Shape input, Shape weight, Shape output)
      : queue_(queue),
        node_(node),
        input_(std::move(input)),
        weight_(std::move(weight)),
        output_(std::move(output)),
        filters_(weight_[0] / node.groups),
        taps_(element_count(weight_) / weight_[0]),
        pixels_(element_count(output_) / (output_[0] * output_[1])) {}

  LazyTensor forward(Factors factors) {
    const LazyTensor weights = as_matrices(factors.right);
    return joined(output_, [&](int64_t first, int64_t rows) {
      const Tensor product = times(weights, windows(factors.left, first, rows));
      Shape shape = with_rows(output_, rows);
      std::swap(shape[0], shape[1]);
      return channels_and_rows_swapped(LazyTensor(product.with_layout(Layout::row_major(shape))));
    });
  }

  LazyTensor input_gradient(Factors factors) {
    const LazyTensor weights = as_matrices(factors.right).permuted_axes({0, 2, 1});
    return joined(input_, [&](int64_t first, int64_t rows) {
      const Tensor product = times(weights, gradients(factors.left, first, rows));
      const Layout targets = window_layout(rows);
      const LazyTensor terms(product.with_layout(Layout::row_major(targets.shape)));
      LazyTensor padded = fold(queue_, terms, targets, padded_shape(rows));
      Layout inside = Layout::row_major(padded.shape());
      for (int64_t axis = 2; axis < std::ssize(input_); ++axis) {
        inside = sliced(std::move(inside), axis, node_.low[axis - 2], input_[axis]);
      }
      return queue_.view(padded, inside);
    });
  }

  LazyTensor weight_gradient(Factors factors) {
    LazyTensor total;
    for_each_part([&](int64_t first, int64_t rows) {
      const LazyTensor part(times(gradients(factors.left, first, rows),
                                  windows(factors.right, first, rows).permuted_axes({0, 2, 1})));
      total = first == 0 ? part
                         : LazyTensor(queue_.packed(
                               queue_.apply(Primitive::Add, part.dtype(), {total, part})));
    });
    return queue_.reshaped(total, weight_);
  }

 private:
  static Shape with_rows(Shape shape, int64_t rows) {
    shape[0] = rows;
    return shape;
  }

  static LazyTensor channels_and_rows_swapped(const LazyTensor& lazy) {
    Shape order(lazy.shape().size());
    std::iota(order.begin(), order.end(), 0);
    std::swap(order[0], order[1]);
    return lazy.permuted_axes(order);
  }

  // Calls visit(first row, rows).
  template <typename Visit>
  void for_each_part(Visit&& visit) const {
    const int64_t row_bytes = node_.groups * taps_ * pixels_ * int64_t{sizeof(float)};
    const int64_t most = std::max<int64_t>(queue_.gpu.memory() / kShareOfMemory / row_bytes, 1);
    for (int64_t first = 0; first < input_[0]; first += most) {
      visit(first, std::min(most, input_[0] - first));
    }
  }

  template <typename Compute>
  LazyTensor joined(const Shape& shape, Compute&& compute) {
    std::vector<LazyTensor> parts;
    for_each_part([&](int64_t first, int64_t rows) { parts.push_back(compute(first, rows)); });
    return parts.size() == 1 ? parts[0] : concat(queue_, parts, 0, shape);
  }

  Tensor times(const LazyTensor& left, const LazyTensor& right) {
    return multiply(queue_, {left, right}, node_.tf32);
  }

  LazyTensor rows_of(LazyTensor& all, int64_t first, int64_t rows) {
    return queue_.view(all, sliced(Layout::row_major(all.shape()), 0, first, rows));
  }

  Shape padded_shape(int64_t rows) const {
    Shape shape = with_rows(input_, rows);
    for (size_t axis = 2; axis < shape.size(); ++axis) {
      shape[axis] += node_.low[axis - 2] + node_.high[axis - 2];
    }
    return shape;
  }

  // [channels, taps..., rows, pixels...] in the padded input.
  Layout window_layout(int64_t rows) const {
    const Shape strides = row_major_strides(padded_shape(rows));
    Layout targets{{input_[1]}, {strides[1]}};
    for (size_t axis = 2; axis < input_.size(); ++axis) {
      targets.shape.push_back(weight_[axis]);
      targets.strides.push_back(strides[axis] * node_.dilations[axis - 2]);
    }
    targets.shape.push_back(rows);
    targets.strides.push_back(strides[0]);
    for (size_t axis = 2; axis < input_.size(); ++axis) {
      targets.shape.push_back(output_[axis]);
      targets.strides.push_back(strides[axis] * node_.strides[axis - 2]);
    }
    return targets;
  }

  // [groups, filters, taps]
  LazyTensor as_matrices(const LazyTensor& weights) {
    return LazyTensor(queue_.stored(queue_.reshaped(weights, {node_.groups, filters_, taps_})));
  }

  // [groups, taps, rows × pixels]
  LazyTensor windows(LazyTensor& input, int64_t first, int64_t rows) {
    Shape low = {0, 0};
    low.insert(low.end(), node_.low.begin(), node_.low.end());
    LazyTensor padded = pad(queue_, rows_of(input, first, rows), constant(input.dtype(), 0, {}),
                            low, padded_shape(rows));
    const Tensor unfolded = queue_.packed(queue_.view(padded, window_layout(rows)));
    return LazyTensor(
        unfolded.with_layout(Layout::row_major({node_.groups, taps_, rows * pixels_})));
  }

  // [groups, filters, rows × pixels]
  LazyTensor gradients(LazyTensor& gradient, int64_t first, int64_t rows) {
    return queue_.reshaped(channels_and_rows_swapped(rows_of(gradient, first, rows)),
                           {node_.groups, filters_, rows * pixels_});
  }

  KernelQueue& queue_;
  const Node& node_;
  Shape input_;
  Shape weight_;
  Shape output_;
  int64_t filters_;  // In one group.
  int64_t taps_;     // Of one filter, over all its channels.
  int64_t pixels_;   // Of one channel of the output.
};

}  // namespace

LazyTensor convolve(KernelQueue& queue, const Node& node, const LazyTensor& first,
                    const LazyTensor& second, const Shape& shape) {
  if (first.size() == 0 || second.size() == 0) {
    return constant(first.dtype(), 0, shape);
  }
  const Factors factors = factors_of(queue, first, second);
  LazyTensor result;
  if (node.primitive == Primitive::Conv) {
    result = Convolution(queue, node, first.shape(), second.shape(), shape).forward(factors);
  } else if (node.primitive == Primitive::ConvInputGrad) {
    result = Convolution(queue, node, shape, second.shape(), first.shape()).input_gradient(factors);
  } else {
    result =
        Convolution(queue, node, second.shape(), shape, first.shape()).weight_gradient(factors);
  }
  return queue.converted(result, first.dtype());
}

}  // namespace nanhunt::cuda
