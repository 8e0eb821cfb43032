// The result type of each primitive. A rule throws on anything that a kernel could not run safely.
#pragma once

#include "graph/primitive.h"

namespace nanhunt {

TensorType source_type(const Node& node, ArgTypes args);
TensorType same_type(const Node& node, ArgTypes args);
TensorType real_type(const Node& node, ArgTypes args);
TensorType bool_type(const Node& node, ArgTypes args);
TensorType complex_type(const Node& node, ArgTypes args);
TensorType select_type(const Node& node, ArgTypes args);
TensorType convert_type(const Node& node, ArgTypes args);
TensorType view_type(const Node& node, ArgTypes args);
TensorType fold_type(const Node& node, ArgTypes args);
TensorType bitcast_type(const Node& node, ArgTypes args);
TensorType concat_type(const Node& node, ArgTypes args);
TensorType pad_type(const Node& node, ArgTypes args);
TensorType gather_type(const Node& node, ArgTypes args);
TensorType scatter_type(const Node& node, ArgTypes args);
TensorType nonzero_type(const Node& node, ArgTypes args);
TensorType reduce_type(const Node& node, ArgTypes args);
TensorType arg_reduce_type(const Node& node, ArgTypes args);
TensorType scan_type(const Node& node, ArgTypes args);
TensorType argsort_type(const Node& node, ArgTypes args);
TensorType dot_type(const Node& node, ArgTypes args);
TensorType conv_type(const Node& node, ArgTypes args);
TensorType conv_input_grad_type(const Node& node, ArgTypes args);
TensorType conv_weight_grad_type(const Node& node, ArgTypes args);
TensorType cholesky_type(const Node& node, ArgTypes args);
TensorType solve_type(const Node& node, ArgTypes args);
TensorType lu_type(const Node& node, ArgTypes args);
TensorType qr_type(const Node& node, ArgTypes args);
TensorType eigh_type(const Node& node, ArgTypes args);
TensorType svd_type(const Node& node, ArgTypes args);
TensorType ctc_type(const Node& node, ArgTypes args);
TensorType fft_type(const Node& node, ArgTypes args);

// The common shape of the indexes of a gather or scatter.
Shape index_shape(ArgTypes indexes);

}  // namespace nanhunt
