#include "graph/type_rules.h"

#include <algorithm>

#include "graph/body.h"
#include "tensor/error.h"

namespace nanhunt {
namespace {

constexpr int64_t kMaxWindowAttribute = int64_t{1} << 20;
// `lu` stores its pivots as floats, and float32 is exact up to here.
constexpr int64_t kMaxMatrixSide = int64_t{1} << 24;

void require_one_dtype(ArgTypes args) {
  for (const TensorType& arg : args) {
    require(arg.dtype == args.front().dtype, "it mixes ", info(args.front().dtype).name, " and ",
            info(arg.dtype).name);
  }
}

Shape common_shape(ArgTypes args) {
  Shape shape;
  for (const TensorType& arg : args) {
    shape = broadcast_shapes(shape, arg.shape);
  }
  return shape;
}

void require_axes(const Node& node, const TensorType& arg) {
  std::vector<bool> seen(arg.shape.size());
  for (const int64_t axis : node.axes) {
    require(axis >= 0 && axis < std::ssize(arg.shape) && !seen[axis], "the axis ", axis,
            " is repeated or out of range");
    seen[axis] = true;
  }
}

void require_one_axis(const Node& node, const TensorType& arg) {
  require(node.axes.size() == 1, "it needs one axis");
  require_axes(node, arg);
}

void require_combine(const Node& node, DType dtype, std::initializer_list<Combine> others) {
  bool allowed = std::ranges::count(others, node.combine) > 0;
  if (node.combine == Combine::Sum || node.combine == Combine::Prod) {
    allowed = dtype != DType::Bool;
  } else if (node.combine == Combine::Max || node.combine == Combine::Min) {
    allowed = !is_complex(dtype);
  } else if (node.combine == Combine::LogSumExp) {
    allowed = allowed && is_float(dtype);
  }
  require(allowed, "its 'combine' does not apply here to ", info(dtype).name);
}

void require_each(const Shape& values, size_t count, int64_t least, int64_t most,
                  const char* name) {
  require(values.size() == count, "'", name, "' needs ", count, " entries");
  for (const int64_t value : values) {
    require(value >= least && value <= most, "'", name, "' holds ", value);
  }
}

Shape gathered_shape(const TensorType& source, ArgTypes indexes) {
  require(indexes.size() <= source.shape.size(), "it has more indexes than axes");
  Shape shape = index_shape(indexes);
  shape.insert(shape.end(), source.shape.begin() + std::ssize(indexes), source.shape.end());
  validate_shape(shape);
  return shape;
}

void require_clamp_target(const Node& node, const TensorType& source, size_t index_count) {
  for (size_t axis = 0; axis < index_count; ++axis) {
    require(node.out_of_range != OutOfRange::Clamp || source.shape[axis] > 0,
            "it clamps to an empty axis");
  }
}

Shape conv_output_shape(const Node& node, const Shape& input, const Shape& weight) {
  require(input.size() >= 3 && weight.size() == input.size(), "its ranks do not fit");
  const size_t spatial = input.size() - 2;
  require_each(node.strides, spatial, 1, kMaxWindowAttribute, "strides");
  require_each(node.dilations, spatial, 1, kMaxWindowAttribute, "dilations");
  require_each(node.low, spatial, 0, kMaxWindowAttribute, "low");
  require_each(node.high, spatial, 0, kMaxWindowAttribute, "high");
  require(node.groups >= 1 && node.groups <= kMaxWindowAttribute &&
              input[1] == weight[1] * node.groups && weight[0] % node.groups == 0,
          "its channels and groups do not fit");
  Shape output = {input[0], weight[0]};
  for (size_t axis = 0; axis < spatial; ++axis) {
    require(weight[axis + 2] >= 1, "its window is empty");
    const int64_t padded = input[axis + 2] + node.low[axis] + node.high[axis];
    const int64_t window = (weight[axis + 2] - 1) * node.dilations[axis] + 1;
    output.push_back(padded < window ? 0 : (padded - window) / node.strides[axis] + 1);
  }
  return output;
}

TensorType conv_grad_type(const Node& node, ArgTypes args, const Shape& input,
                          const Shape& weight) {
  require_one_dtype(args);
  require(conv_output_shape(node, input, weight) == args[0].shape,
          "the gradient's shape is not that of the output");
  return {args[0].dtype, node.shape};
}

struct MatrixSize {
  int64_t rows;
  int64_t columns;
};

MatrixSize matrix_size(const TensorType& arg) {
  require(arg.shape.size() >= 2, to_string(arg), " is no matrix");
  require(!is_narrow_float(arg.dtype), "it cannot take ", info(arg.dtype).name);
  const MatrixSize size{arg.shape[arg.shape.size() - 2], arg.shape.back()};
  require(std::max(size.rows, size.columns) <= kMaxMatrixSide, "a matrix has more than ",
          kMaxMatrixSide, " rows or columns");
  return size;
}

int64_t square_size(const TensorType& arg) {
  const auto [rows, columns] = matrix_size(arg);
  require(rows == columns, to_string(arg), " is not square");
  return rows;
}

TensorType with_matrix_size(TensorType type, int64_t rows, int64_t columns) {
  type.shape[type.shape.size() - 2] = rows;
  type.shape.back() = columns;
  return type;
}

}  // namespace

Shape index_shape(ArgTypes indexes) {
  for (const TensorType& index : indexes) {
    require(is_integer(index.dtype), "an index is ", info(index.dtype).name);
  }
  return common_shape(indexes);
}

TensorType source_type(const Node& node, ArgTypes /*args*/) {
  require(node.primitive != Primitive::Iota || node.shape.size() == 1, "it needs a size");
  return {node.dtype, node.shape};
}

TensorType same_type(const Node& /*node*/, ArgTypes args) {
  require_one_dtype(args);
  return {args.front().dtype, common_shape(args)};
}

TensorType real_type(const Node& node, ArgTypes args) {
  TensorType type = same_type(node, args);
  if (is_complex(type.dtype)) {
    type.dtype = type.dtype == DType::Complex64 ? DType::Float32 : DType::Float64;
  }
  return type;
}

TensorType bool_type(const Node& node, ArgTypes args) {
  return {DType::Bool, same_type(node, args).shape};
}

TensorType complex_type(const Node& node, ArgTypes args) {
  const TensorType part = same_type(node, args);
  require(!is_narrow_float(part.dtype), "its parts must be float32 or float64");
  return {part.dtype == DType::Float32 ? DType::Complex64 : DType::Complex128, part.shape};
}

TensorType select_type(const Node& /*node*/, ArgTypes args) {
  require_one_dtype(args.subspan(1));
  return {args[1].dtype, common_shape(args)};
}

TensorType convert_type(const Node& node, ArgTypes args) {
  return {node.dtype, args[0].shape};
}

TensorType view_type(const Node& node, ArgTypes args) {
  const Layout view{node.shape, node.strides, node.offset};
  require(view.fits(element_count(args[0].shape)), "it reaches outside its argument");
  return {args[0].dtype, node.shape};
}

TensorType fold_type(const Node& node, ArgTypes args) {
  const Layout view{args[0].shape, node.strides, node.offset};
  require(view.fits(element_count(node.shape)), "it reaches outside its result");
  return {args[0].dtype, node.shape};
}

TensorType bitcast_type(const Node& node, ArgTypes args) {
  require(element_count(node.shape) * info(node.dtype).bytes ==
              element_count(args[0].shape) * info(args[0].dtype).bytes,
          "it changes the number of bytes");
  return {node.dtype, node.shape};
}

TensorType concat_type(const Node& node, ArgTypes args) {
  require_one_dtype(args);
  require_one_axis(node, args[0]);
  TensorType type = args[0];
  for (const TensorType& arg : args.subspan(1)) {
    require(arg.shape.size() == type.shape.size(), "its arguments differ in rank");
    Shape expected = type.shape;
    expected[node.axis()] = arg.shape[node.axis()];
    require(arg.shape == expected, "its arguments differ along another axis");
    type.shape[node.axis()] += arg.shape[node.axis()];
    validate_shape(type.shape);
  }
  return type;
}

TensorType pad_type(const Node& node, ArgTypes args) {
  require_one_dtype(args);
  require(args[1].shape.empty(), "the padding is no scalar");
  TensorType type = args[0];
  require_each(node.low, type.shape.size(), 0, kMaxElements, "low");
  require_each(node.high, type.shape.size(), 0, kMaxElements, "high");
  for (size_t axis = 0; axis < type.shape.size(); ++axis) {
    type.shape[axis] += node.low[axis] + node.high[axis];
  }
  return type;
}

TensorType gather_type(const Node& node, ArgTypes args) {
  require(node.out_of_range != OutOfRange::Drop, "only a scatter can drop");
  const Shape shape = gathered_shape(args[0], args.subspan(1));
  require_clamp_target(node, args[0], args.size() - 1);
  return {args[0].dtype, shape};
}

TensorType scatter_type(const Node& node, ArgTypes args) {
  require(node.out_of_range != OutOfRange::Fill, "only a gather can fill");
  require_one_dtype(args.first(2));
  require_combine(node, args[0].dtype, {Combine::Set});
  const Shape shape = gathered_shape(args[0], args.subspan(2));
  require_clamp_target(node, args[0], args.size() - 2);
  require(broadcast_shapes(shape, args[1].shape) == shape, "the updates do not fit the indexes");
  return args[0];
}

TensorType nonzero_type(const Node& node, ArgTypes /*args*/) {
  require(node.shape.size() == 1, "it needs a size");
  return {DType::Int64, node.shape};
}

TensorType reduce_type(const Node& node, ArgTypes args) {
  require_axes(node, args[0]);
  require_combine(node, args[0].dtype, {});
  TensorType type = args[0];
  for (const int64_t axis : node.axes) {
    type.shape[axis] = 1;
  }
  return type;
}

TensorType arg_reduce_type(const Node& node, ArgTypes args) {
  require_one_axis(node, args[0]);
  require(node.combine == Combine::Max || node.combine == Combine::Min, "it needs max or min");
  require(args[0].shape[node.axis()] > 0, "its axis is empty");
  return {DType::Int64, reduce_type(node, args).shape};
}

TensorType scan_type(const Node& node, ArgTypes args) {
  require_one_axis(node, args[0]);
  require_combine(node, args[0].dtype, {Combine::LogSumExp});
  return args[0];
}

TensorType argsort_type(const Node& node, ArgTypes args) {
  require_one_axis(node, args[0]);
  return {DType::Int64, args[0].shape};
}

TensorType dot_type(const Node& /*node*/, ArgTypes args) {
  require_one_dtype(args);
  const Shape& left = args[0].shape;
  const Shape& right = args[1].shape;
  const size_t rank = left.size();
  if (rank < 2 || right.size() != rank || left[rank - 1] != right[rank - 2] ||
      !std::equal(left.begin(), left.end() - 2, right.begin())) {
    fail("it cannot multiply ", to_string(left), " by ", to_string(right));
  }
  TensorType type = args[0];
  type.shape.back() = right.back();
  return type;
}

TensorType conv_type(const Node& node, ArgTypes args) {
  require_one_dtype(args);
  return {args[0].dtype, conv_output_shape(node, args[0].shape, args[1].shape)};
}

TensorType conv_input_grad_type(const Node& node, ArgTypes args) {
  return conv_grad_type(node, args, node.shape, args[1].shape);
}

TensorType conv_weight_grad_type(const Node& node, ArgTypes args) {
  return conv_grad_type(node, args, args[1].shape, node.shape);
}

TensorType cholesky_type(const Node& /*node*/, ArgTypes args) {
  square_size(args[0]);
  return args[0];
}

TensorType solve_type(const Node& /*node*/, ArgTypes args) {
  require_one_dtype(args);
  if (with_matrix_size(args[0], square_size(args[0]), matrix_size(args[1]).columns) != args[1]) {
    fail("it cannot solve ", to_string(args[0]), " for ", to_string(args[1]));
  }
  return args[1];
}

TensorType lu_type(const Node& /*node*/, ArgTypes args) {
  const auto [rows, columns] = matrix_size(args[0]);
  return with_matrix_size(args[0], rows + 1, columns);
}

TensorType qr_type(const Node& node, ArgTypes args) {
  const auto [rows, columns] = matrix_size(args[0]);
  return with_matrix_size(args[0], rows + columns, node.full ? rows : std::min(rows, columns));
}

TensorType eigh_type(const Node& /*node*/, ArgTypes args) {
  const int64_t size = square_size(args[0]);
  return with_matrix_size(args[0], size + 1, size);
}

TensorType svd_type(const Node& node, ArgTypes args) {
  const auto [rows, columns] = matrix_size(args[0]);
  const int64_t width = node.full ? std::max(rows, columns) : std::min(rows, columns);
  return with_matrix_size(args[0], rows + columns + 1, width);
}

TensorType ctc_type(const Node& node, ArgTypes args) {
  const Shape& scores = args[0].shape;
  require(scores.size() == 3 && args[1].shape.size() == 2, "its ranks do not fit");
  const Shape batch = {scores[0]};
  require(args[1].shape[0] == scores[0] && args[2].shape == batch && args[3].shape == batch,
          "its batch sizes differ");
  for (const TensorType& arg : args.subspan(1)) {
    require(is_integer(arg.dtype), "its labels and lengths must be integers");
  }
  require(node.blank >= 0 && node.blank < scores[2], "the blank ", node.blank, " is no class");
  return {args[0].dtype, node.primitive == Primitive::CtcLoss ? batch : scores};
}

TensorType fft_type(const Node& /*node*/, ArgTypes args) {
  require(!args[0].shape.empty(), "it needs an axis");
  return args[0];
}

}  // namespace nanhunt
