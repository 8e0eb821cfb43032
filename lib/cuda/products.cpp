#include <climits>

#include "cuda/primitives.h"

namespace nanhunt::cuda {
namespace {

// Below the limit of a grid's second and third axes, whichever cuBLAS uses for the batch.
constexpr int64_t kMostMatricesPerCall = 32768;

// Empty if cuBLAS cannot read the layout.
std::optional<Matrices> as_matrices(const Tensor& tensor) {
  const Layout& layout = tensor.layout;
  const size_t rank = layout.shape.size();
  const Layout batch = Layout{Shape(layout.shape.begin(), layout.shape.end() - 2),
                              Shape(layout.strides.begin(), layout.strides.end() - 2)}
                           .coalesced();
  const int64_t batch_stride = batch.strides.empty() ? 0 : batch.strides[0];
  if (batch.shape.size() > 1 || batch_stride < 0) {
    return std::nullopt;
  }
  for (const bool by_columns : {false, true}) {
    const size_t inner = by_columns ? rank - 2 : rank - 1;
    const size_t outer = by_columns ? rank - 1 : rank - 2;
    const int64_t leading = layout.shape[outer] == 1 ? layout.shape[inner] : layout.strides[outer];
    const bool contiguous = layout.shape[inner] == 1 || layout.strides[inner] == 1;
    if (contiguous && leading >= layout.shape[inner] && leading <= INT_MAX) {
      return Matrices{tensor.memory.get() + layout.offset * info(tensor.dtype).bytes, by_columns,
                      static_cast<int>(leading), batch_stride};
    }
  }
  return std::nullopt;
}

Tensor readable_by_blas(KernelQueue& queue, const LazyTensor& factor) {
  std::optional<Tensor> tensor = factor.tensor();
  return tensor && as_matrices(*tensor) ? std::move(*tensor) : queue.packed(factor);
}

Matrices matrices_from(const Tensor& tensor, int64_t first) {
  Matrices matrices = as_matrices(tensor).value();
  matrices.data = static_cast<const std::byte*>(matrices.data) +
                  first * matrices.batch_stride * info(tensor.dtype).bytes;
  return matrices;
}

// The sum of [..., rows, depth, 1] times [..., 1, depth, columns], which is never stored.
LazyTensor integer_dot(KernelQueue& queue, const LazyTensor& left, const LazyTensor& right,
                       const Shape& shape) {
  Shape left_shape = left.shape();
  Shape right_shape = right.shape();
  left_shape.push_back(1);
  right_shape.insert(right_shape.end() - 2, 1);
  const LazyTensor terms =
      queue.apply(Primitive::Mul, left.dtype(),
                  {queue.reshaped(left, left_shape), queue.reshaped(right, right_shape)});
  return queue.reshaped(reduce(queue, terms, {std::ssize(shape) - 1}, Combine::Sum), shape);
}

}  // namespace

// Bodies widen the factors where a bias is added before rounding. Products of 16-bit floats are
// exact in float32, so going back to them changes nothing but lets the tensor cores do the work.
Factors factors_of(KernelQueue& queue, const LazyTensor& left, const LazyTensor& right) {
  const DType dtype = compute_type(left.dtype());
  Factors wide{queue.converted(left, dtype), queue.converted(right, dtype)};
  const std::optional<LazyTensor> first = wide.left.before_widening();
  const std::optional<LazyTensor> second = wide.right.before_widening();
  if (!first || !second || first->dtype() != second->dtype()) {
    return wide;
  }
  const bool has_cores = first->dtype() == DType::Float16 ||
                         (first->dtype() == DType::BFloat16 && queue.gpu.multiplies_bfloat16());
  return has_cores ? Factors{*first, *second} : wide;
}

Tensor multiply(KernelQueue& queue, const Factors& factors, bool tf32) {
  Shape shape = factors.left.shape();
  const int64_t depth = shape.back();
  const int64_t rows = shape[shape.size() - 2];
  const int64_t columns = shape.back() = factors.right.shape().back();
  if (std::max({rows, columns, depth}) > INT_MAX) {
    throw Unsupported("a matrix with 2^31 rows or columns");
  }
  const Tensor left = readable_by_blas(queue, factors.left);
  const Tensor right = readable_by_blas(queue, factors.right);
  Tensor result = queue.gpu.allocate(compute_type(left.dtype), shape);
  const int64_t count = result.size() / (rows * columns);
  for (int64_t first = 0; first < count; first += kMostMatricesPerCall) {
    queue.gpu.multiply(
        {.dtype = left.dtype,
         .tf32 = tf32,
         .left = matrices_from(left, first),
         .right = matrices_from(right, first),
         .result = result.memory.get() + first * rows * columns * info(result.dtype).bytes,
         .batch = static_cast<int>(std::min(count - first, kMostMatricesPerCall)),
         .rows = static_cast<int>(rows),
         .columns = static_cast<int>(columns),
         .depth = static_cast<int>(depth)});
  }
  return result;
}

LazyTensor dot(KernelQueue& queue, const Node& node, const LazyTensor& left,
               const LazyTensor& right, const Shape& shape) {
  if (left.size() == 0) {
    return constant(left.dtype(), 0, shape);
  }
  if (is_integer(left.dtype())) {
    return integer_dot(queue, left, right, shape);
  }
  const Tensor product = multiply(queue, factors_of(queue, left, right), node.tf32);
  return queue.converted(LazyTensor(product), left.dtype());
}

}  // namespace nanhunt::cuda
