// Convolutions as matrix products with the unfolded input.
//
// For one group, the unfolded input has a row for each tap (input channel and window position) and
// a column for each pixel (image and output position). Over the padded input it is a strided view.
#include "cpu/kernel_call.h"
#include "cpu/reduction.h"
#include "cpu/unfolded.h"

namespace nanhunt::cpu {
namespace {

// The size of a task's tile of the result. Each task repacks its left operand, so wide tiles are
// cheaper, as long as they fit in the L2 cache.
constexpr int64_t kRowTile = 64;
constexpr int64_t kColumnTile = 816;
constexpr int64_t kRowUnit = 32;
constexpr int64_t kColumnUnit = 48;
constexpr int64_t kWantedConvTasks = 8;
// The taps and the pixels of a tile of the input's gradient.
constexpr int64_t kGradientTile = 384;
// implicit_gemm.cpp vectorises across filters, so with fewer than this most lanes would be idle.
constexpr int64_t kFewestImplicitFilters = 16;

// The sizes of one convolution, for each group where that applies.
struct Geometry {
  Node node;
  Shape weight;
  Shape output;
  int64_t filters = weight[0] / node.groups;
  int64_t taps = element_count(weight) / weight[0];
  int64_t window = taps / weight[1];
  int64_t pixels = element_count(output) / output[1];
  int64_t image_pixels = pixels / output[0];

  // Rows are the taps of all groups.
  Unfolded unfold_input(const Tensor& padded) const {
    const Shape& strides = padded.layout.strides;
    Layout rows{{padded.shape()[1]}, {strides[1]}};
    Layout columns{{output[0]}, {strides[0]}};
    for (size_t axis = 2; axis < output.size(); ++axis) {
      rows.shape.push_back(weight[axis]);
      rows.strides.push_back(strides[axis] * node.dilations[axis - 2]);
      columns.shape.push_back(output[axis]);
      columns.strides.push_back(strides[axis] * node.strides[axis - 2]);
    }
    return {padded, rows, columns};
  }

  // Rows are the filters of all groups.
  static Unfolded unfold_output(const Tensor& tensor) {
    return {tensor, axes_of(tensor.layout, 1, 2),
            sliced(axes_of(tensor.layout, 0, tensor.shape().size()), 1, 0, 1)};
  }

  // For a row-major tensor that holds one or more copies of the weight's shape. Rows are filters.
  Unfolded unfold_weights(const Tensor& tensor) const {
    return {tensor, {{tensor.size() / taps}, {taps}}, {{taps}, {1}}};
  }

  // The result's rows are filters. For a 1x1 window, im2col copies no more than the input.
  void multiply(const UnfoldedPart& left, const UnfoldedPart& right,
                const UnfoldedPart& result) const {
    if (filters >= kFewestImplicitFilters && window > 1) {
      multiply_implicit(left, right, result);
    } else {
      multiply_im2col(left, right, result, false);
    }
  }

  Tiling filter_tiles() const { return {filters, window > 1 ? kRowTile : 4 * kRowTile, kRowUnit}; }

  Tile taps_of(int64_t group, Tile tile) const { return {group * taps + tile.start, tile.length}; }
  Tile filters_of(int64_t group, Tile tile) const {
    return {group * filters + tile.start, tile.length};
  }
};

void forward(ThreadPool& threads, const Geometry& conv, const Tensor& padded, const Tensor& weight,
             const Tensor& result) {
  const Unfolded input = conv.unfold_input(padded);
  const Unfolded weights = conv.unfold_weights(weight);
  const Unfolded output = Geometry::unfold_output(result);
  const Tile taps{0, conv.taps};
  const Tiling pixels(conv.pixels, kColumnTile, kColumnUnit);
  const Tiling filters = conv.filter_tiles();
  const int64_t tiles = conv.node.groups * pixels.count() * filters.count();
  threads.split(tiles, conv.taps * pixels.longest(), [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const int64_t group = number / filters.count() / pixels.count();
      const Tile pixel = pixels[number / filters.count() % pixels.count()];
      const Tile filter = conv.filters_of(group, filters[number % filters.count()]);
      conv.multiply(weights.part(filter, taps), input.part(conv.taps_of(group, taps), pixel),
                    output.part(filter, pixel));
    }
  });
}

// Overlapping windows add to the same elements, so each task takes whole channels of whole images.
void input_gradient(ThreadPool& threads, const Geometry& conv, const Tensor& gradient,
                    const Tensor& weight, const Tensor& padded) {
  const Unfolded input = conv.unfold_input(padded);
  const Unfolded weights = conv.unfold_weights(weight);
  const Unfolded output = Geometry::unfold_output(gradient);
  const Tiling images(conv.output[0], std::max<int64_t>(kGradientTile / conv.image_pixels, 1));
  const Tiling channels(conv.weight[1], std::max<int64_t>(kGradientTile / conv.window, 1));
  const int64_t tiles = conv.node.groups * images.count() * channels.count();
  const int64_t cost = channels.longest() * conv.window * images.longest() * conv.image_pixels;
  threads.split(tiles, cost, [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      const int64_t group = number / channels.count() / images.count();
      const Tile image = images[number / channels.count() % images.count()];
      const Tile channel = channels[number % channels.count()];
      const Tile tap{channel.start * conv.window, channel.length * conv.window};
      const Tile filters = conv.filters_of(group, {0, conv.filters});
      const Tiling pixels(image.length * conv.image_pixels, kGradientTile, kColumnUnit);
      for (int64_t i = 0; i < pixels.count(); ++i) {
        const Tile pixel{image.start * conv.image_pixels + pixels[i].start, pixels[i].length};
        multiply_im2col(weights.part(filters, tap).transposed(), output.part(filters, pixel),
                        input.part(conv.taps_of(group, tap), pixel), true);
      }
    }
  });
}

// If tiling the weight gives too few tasks, the pixels are split too, each part with its own sums.
Tiling pixel_splits(const Geometry& conv) {
  const int64_t tasks =
      conv.node.groups * divide_up(conv.taps, kColumnTile) * conv.filter_tiles().count();
  return {conv.pixels,
          std::max(divide_up(conv.pixels, divide_up(kWantedConvTasks, tasks)), kColumnTile)};
}

void weight_gradient(ThreadPool& threads, const Geometry& conv, const Tensor& gradient,
                     const Tensor& padded, const Tensor& partials) {
  const Unfolded input = conv.unfold_input(padded);
  const Unfolded output = Geometry::unfold_output(gradient);
  const Unfolded sums = conv.unfold_weights(partials);
  const Tiling taps(conv.taps, kColumnTile, kColumnUnit);
  const Tiling filters = conv.filter_tiles();
  const Tiling splits = pixel_splits(conv);
  const int64_t tiles = splits.count() * conv.node.groups * taps.count() * filters.count();
  threads.split(tiles, taps.longest() * splits.longest(), [&](int64_t begin, int64_t end) {
    for (int64_t number = begin; number < end; ++number) {
      // There is a matrix of partial sums for each split and group.
      const int64_t matrix = number / filters.count() / taps.count();
      const int64_t group = matrix % conv.node.groups;
      const Tile split = splits[matrix / conv.node.groups];
      const Tile tap = taps[number / filters.count() % taps.count()];
      const Tile filter = filters[number % filters.count()];
      conv.multiply(output.part(conv.filters_of(group, filter), split),
                    input.part(conv.taps_of(group, tap), split).transposed(),
                    sums.part(conv.filters_of(matrix, filter), tap));
    }
  });
}

Shape padded_shape(const Node& node, Shape shape) {
  for (size_t axis = 0; axis < node.low.size(); ++axis) {
    shape[axis + 2] += node.low[axis] + node.high[axis];
  }
  validate_shape(shape);
  return shape;
}

TensorRef padded_input(const KernelCall& call, const TensorRef& input, DType dtype) {
  const Shape shape = padded_shape(call.node, input.shape());
  if (shape == input.shape()) {
    return packed(call.plan, input, dtype);
  }
  Shape low = call.node.low;
  low.insert(low.begin(), 2, 0);
  TensorRef padded = call.plan.temporary(dtype, shape);
  pad_into(call.plan, input, zeros(call.plan, dtype, {}), low, padded);
  return padded;
}

bool has_no_terms(const KernelCall& call) {
  return call.args[0].size() == 0 || call.args[1].size() == 0;
}

using ConvKernel = void (*)(ThreadPool&, const Geometry&, const Tensor&, const Tensor&,
                            const Tensor&);

void add_conv(Plan& plan, ConvKernel kernel, const Geometry& conv, std::vector<TensorRef> args,
              const TensorRef& result) {
  plan.add_kernel(std::move(args), result, [=](ThreadPool& threads, auto tensors, auto& out) {
    kernel(threads, conv, tensors[0], tensors[1], out);
  });
}

// With stride 1 and an output as large as the input, the input's gradient is a plain convolution
// with the mirrored weight. That is faster than adding into overlapping windows.
bool can_mirror(const KernelCall& call) {
  const Shape& output = call.args[0].shape();
  const Shape& input = call.type.shape;
  return std::ranges::all_of(call.node.strides, [](int64_t stride) { return stride == 1; }) &&
         std::equal(input.begin() + 2, input.end(), output.begin() + 2);
}

// Swaps filters and channels in each group, and reverses the window.
TensorRef mirrored_weight(Plan& plan, const TensorRef& weight, int64_t groups, DType dtype) {
  Layout view = weight.layout;
  for (size_t axis = 2; axis < view.shape.size(); ++axis) {
    view.offset += (view.shape[axis] - 1) * view.strides[axis];
    view.strides[axis] = -view.strides[axis];
  }
  const int64_t filters = view.shape[0] / groups;
  view.shape[0] = filters;
  std::swap(view.shape[0], view.shape[1]);
  std::swap(view.strides[0], view.strides[1]);
  Shape shape = view.shape;
  shape[0] *= groups;
  view.shape.insert(view.shape.begin(), groups);
  view.strides.insert(view.strides.begin(), filters * weight.layout.strides[0]);
  const TensorRef copy = packed(plan, weight.with_layout(view), dtype);
  return copy.with_layout({shape, row_major_strides(shape), copy.layout.offset});
}

}  // namespace

TensorRef plan_conv(const KernelCall& call) {
  if (has_no_terms(call)) {
    return zeros(call.plan, call.type.dtype, call.type.shape);
  }
  const DType dtype = compute_type(call.type.dtype);
  TensorRef result = call.packed_result(dtype);
  add_conv(call.plan, forward, {call.node, call.args[1].shape(), call.type.shape},
           {padded_input(call, call.args[0], dtype), packed(call.plan, call.args[1], dtype)},
           result);
  return result;
}

TensorRef plan_conv_input_grad(const KernelCall& call) {
  if (has_no_terms(call)) {
    return zeros(call.plan, call.type.dtype, call.type.shape);
  }
  const DType dtype = compute_type(call.type.dtype);
  if (can_mirror(call)) {
    Node mirror = call.node;
    std::swap(mirror.low, mirror.high);
    const TensorRef weight = mirrored_weight(call.plan, call.args[1], mirror.groups, dtype);
    return plan_conv({call.plan, mirror, {call.args[0], weight}, call.type, call.target});
  }
  const Shape shape = padded_shape(call.node, call.type.shape);
  TensorRef padded =
      shape == call.type.shape ? call.packed_result(dtype) : call.plan.temporary(dtype, shape);
  copy(call.plan, zeros(call.plan, dtype, {}), padded);
  add_conv(call.plan, input_gradient, {call.node, call.args[1].shape(), call.args[0].shape()},
           {converted(call.plan, call.args[0], dtype), packed(call.plan, call.args[1], dtype)},
           padded);
  for (size_t axis = 2; axis < shape.size(); ++axis) {
    padded.layout = sliced(padded.layout, axis, call.node.low[axis - 2], call.type.shape[axis]);
  }
  return padded;
}

TensorRef plan_conv_weight_grad(const KernelCall& call) {
  if (has_no_terms(call)) {
    return zeros(call.plan, call.type.dtype, call.type.shape);
  }
  const DType dtype = compute_type(call.type.dtype);
  const Geometry conv{call.node, call.type.shape, call.args[0].shape()};
  const int64_t splits = pixel_splits(conv).count();
  TensorRef partials = splits == 1
                           ? call.packed_result(dtype)
                           : call.plan.temporary(dtype, Shape{splits, element_count(conv.weight)});
  add_conv(call.plan, weight_gradient, conv,
           {converted(call.plan, call.args[0], dtype), padded_input(call, call.args[1], dtype)},
           partials);
  if (splits == 1) {
    return partials;
  }
  LoopBuilder loop(call.plan, partials.shape());
  const Node sum{.primitive = Primitive::Reduce, .axes = {0}, .combine = Combine::Sum};
  return emit_reduction(call.plan, loop, loop.load(partials), sum)
      .with_layout(Layout::row_major(conv.weight));
}

}  // namespace nanhunt::cpu
