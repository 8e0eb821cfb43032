"""One entry for each lowering: a function, and the shapes of its float arguments."""

import inspect

import numpy as np
import tensorflow as tf

raw, nn, linalg, math = tf.raw_ops, tf.nn, tf.linalg, tf.math

V, M, IMAGE, VOLUME = (12,), (4, 6), (2, 6, 7, 4), (2, 4, 5, 4, 2)


def data(values, dtype="int32"):
    """From an array, since the recorder folds arithmetic on constants."""
    return tf.constant(np.array(values, dtype))


def assigned(x, change):
    variable = tf.Variable(tf.zeros_like(x))
    variable.assign(x)
    change(variable)
    return variable.read_value()


def applied(op, slots, *scalars, **attrs):
    def update(x, grad):
        variables = [tf.Variable(tf.ones_like(x) * (number + 1)) for number in range(slots)]
        variables[0].assign(x)
        arguments = [grad if scalar is None else scalar for scalar in scalars]
        arguments = [*(variable.handle for variable in variables), *arguments]
        names = inspect.signature(getattr(raw, op)).parameters
        getattr(raw, op)(**dict(zip(names, arguments, strict=False)), **attrs)
        return [variable.read_value() for variable in variables]

    return update


def positive_definite(x):
    return tf.matmul(x, x, transpose_b=True) + 2 * tf.eye(x.shape[-1])


def complex_of(x):
    return tf.complex(x, tf.reverse(x, [-1]))


def sparse(values):
    return tf.SparseTensor(data([[0, 1], [0, 3], [2, 0], [2, 2]], "int64"), values, [3, 4])


def ctc(logits, transcripts, frames):
    labels = tf.sparse.from_dense(data(transcripts))
    return nn.ctc_loss(labels, logits, None, data(frames), blank_index=0)


def in_function(function):
    return lambda *args: tf.function(function, autograph=False)(*args)


def tensor_array(x):
    array = tf.TensorArray(tf.float32, 5, element_shape=[6]).scatter([3, 0, 1, 4], x)
    return array.write(2, array.read(0) * 2).gather([2, 4, 2]), array.concat()


def split_array(x):
    array = tf.TensorArray(tf.float32, 2, infer_shape=False).split(x, [1, 3])
    return array.read(1), array.concat()


UNARY = """
    abs negative floor ceil round rint sign square reciprocal exp expm1 log log1p sqrt rsqrt sin cos
    tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid softplus softsign
    log_sigmoid is_nan is_inf is_finite
"""
ACTIVATIONS = "relu relu6 elu selu leaky_relu gelu silu"
BINARY = """
    add subtract multiply truediv maximum minimum squared_difference divide_no_nan multiply_no_nan
    xdivy xlogy xlog1py atan2 pow equal not_equal less less_equal greater greater_equal floormod
    floordiv
"""

# These also run on NaN, Inf and zeros.
SPECIAL = {
    **{name: (getattr(math, name), V) for name in UNARY.split()},
    **{name: (getattr(nn, name), V) for name in ACTIVATIONS.split()},
    **{name: (getattr(math, name), (12, 1), V) for name in BINARY.split()},
    "clip_by_value": (lambda x: tf.clip_by_value(x, -0.5, 0.5), V),
    "where": (lambda x, y: tf.where(x > 0, x, y), (12, 1), V),
    "select_rows": (lambda x, y: tf.compat.v1.where(x[:, 0] > 0, x, y), M, M),
    "add_n": (lambda x, y: tf.add_n([x, y, x]), V, V),
    "cast": (lambda x: [tf.cast(x * 1e5, kind) for kind in ("float16", "bool", "float64")], V),
    "bias_add": (nn.bias_add, M, (6,)),
    # By row, since the oneDNN kernel of some processors makes only part of a bad row NaN.
    "softmax": (lambda x: tf.reduce_sum(nn.softmax(x) * tf.cast([1, 3], x.dtype), 1), (12, 2)),
    "log_softmax": (nn.log_softmax, (12, 2)),
    "logsumexp": (lambda x: tf.reduce_logsumexp(x, 1), (12, 2)),
    "sum": (lambda x: tf.reduce_sum(x, 1), (12, 2)),
    "mean": (lambda x: tf.reduce_mean(x, -1, keepdims=True), (12, 2)),
    "prod": (lambda x: tf.reduce_prod(x, 1), (12, 2)),
    "max": (lambda x: [tf.reduce_max(x, 1), tf.reduce_min(x, 1)], (12, 2)),
    "mean_of_nothing": (lambda x: tf.reduce_mean(x[:0]), V),
    "norm": (lambda x: tf.norm(x, axis=1), (12, 2)),
    "l2_loss": (nn.l2_loss, V),
    "cumsum": (lambda x: tf.cumsum(x, 1), (12, 2)),
    "cross_entropy": (
        lambda x: nn.softmax_cross_entropy_with_logits(tf.one_hot([0, 1] * 6, 2), x),
        (12, 2),
    ),
    "sparse_cross_entropy": (
        lambda x: nn.sparse_softmax_cross_entropy_with_logits(data([0, 1] * 6), x),
        (12, 2),
    ),
    "sigmoid_cross_entropy": (nn.sigmoid_cross_entropy_with_logits, V, V),
    "matmul": (tf.matmul, (12, 2), (2, 3)),
    "gather": (lambda x: tf.gather(x, data([[3, 0], [3, 11]])), V),
    "unsorted_segment_sum": (lambda x: math.unsorted_segment_sum(x, data([0, 1, -1, 4] * 3), 6), V),
    "avg_pool": (lambda x: nn.avg_pool2d(x, 2, 2, "VALID"), (6, 2, 2, 1)),
}

ORDINARY = {
    "special_functions": (
        lambda x: [
            math.lgamma(x * x + 1),
            math.erfinv(tf.tanh(x) * 0.9),
            math.ndtri(tf.sigmoid(x)),
        ],
        V,
    ),
    "integers": (
        lambda: [
            f(data([7, -7, 7, -7, 0]), data([2, 2, -2, -2, 3]))
            for f in (
                math.floordiv,
                math.floormod,
                tf.truncatediv,
                tf.truncatemod,
                tf.bitwise.bitwise_xor,
                tf.maximum,
            )
        ],
    ),
    "logic": (lambda x: [tf.reduce_any(x > 1, 0), tf.reduce_all((x < 1) | ~(x > -1), 1)], M),
    "to_integer": (lambda x: [tf.cast(x * 9, tf.int32), tf.bitcast(x, tf.int32)], M),
    "complex": (
        lambda x: [f(complex_of(x)) for f in (tf.abs, math.angle, math.conj, tf.exp, tf.square)],
        M,
    ),
    "cross": (linalg.cross, (4, 3), (4, 3)),
    "check_numerics": (lambda x: tf.debugging.check_numerics(x, "x"), M),
    "moments": (lambda x: list(nn.moments(x, [0])), M),
    "euclidean_norm": (lambda x: math.reduce_euclidean_norm(x, 0), M),
    "arg_max": (lambda x: [tf.argmax(x, 1), tf.argmin(x, 0, tf.int32)], M),
    "scans": (
        lambda x: [
            tf.cumsum(x, 0, True, True),
            math.cumprod(x, 1, True),
            math.cumulative_logsumexp(x, 1),
        ],
        M,
    ),
    "top_k": (lambda x: [*nn.top_k(x, 3), tf.sort(x), raw.NthElement(input=x, n=2)], M),
    "in_top_k": (lambda x: nn.in_top_k(data([0, 5, 2, 9]), x, 3), M),
    "search": (lambda x: [tf.searchsorted(x, -x, side) for side in ("left", "right")], M),
    "bucketize": (lambda x: raw.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5]), M),
    "creation": (
        lambda x: [
            tf.fill([2, 3], x[0]),
            tf.ones_like(x),
            tf.range(0.5, 3.0, 0.7),
            tf.linspace(x[0], x[1], 4),
        ],
        V,
    ),
    "one_hot": (
        lambda: [tf.one_hot(data([[0, 3], [-1, 1]]), 3, axis=axis) for axis in (0, 1, -1)],
    ),
    "transpose": (lambda x: tf.transpose(x, [2, 0, 3, 1]), IMAGE),
    "tile": (
        lambda x: [
            tf.tile(x, [2, 3]),
            tf.broadcast_to(x, [2, 4, 6]),
            tf.repeat(x, data([1, 0, 2, 3]), 0),
        ],
        M,
    ),
    "stack": (
        lambda x, y: [tf.stack([x, y], -1), tf.concat([x, y[:0], y], 0), *tf.unstack(x)],
        M,
        M,
    ),
    "split": (
        lambda x: [*tf.split(x, 3, 1), *tf.split(x, [1, -1], 0), tf.slice(x, [1, 2], [2, -1])],
        M,
    ),
    "index": (
        lambda x: [x[1], x[..., ::-2], x[None, -1, 4:1:-1, ..., None, 2], x[:, 9:], x[:, -3:, 1]],
        IMAGE,
    ),
    "pad": (
        lambda x: [
            tf.pad(x, [[1, 2], [0, 3]], mode, 2.5) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")
        ],
        M,
    ),
    "reverse": (
        lambda x: [
            tf.reverse(x, [0, 1]),
            tf.roll(x, [1, -8], [0, 1]),
            tf.reverse_sequence(x, data([0, 6, 3, 1]), 1, 0),
        ],
        M,
    ),
    "diagonals": (
        lambda x: [
            linalg.diag(x),
            linalg.diag(x[0], k=-1),
            linalg.diag_part(x, k=3),
            linalg.set_diag(x, x[:, 5]),
            linalg.trace(x),
        ],
        M,
    ),
    "tensor_diagonals": (lambda x: linalg.tensor_diag_part(linalg.tensor_diag(x) + 1), (2, 3)),
    "band_part": (lambda x: [linalg.band_part(x, -1, 0), linalg.band_part(x, 1, 2)], M),
    "space_to_batch": (lambda x: tf.space_to_batch(x, [2, 3], [[1, 1], [2, 0]]), IMAGE),
    "space_to_depth": (lambda x: nn.space_to_depth(x, 2), (2, 4, 6, 3)),
    "gather_axes": (
        lambda x: [
            tf.gather(x, data([[3, 0], [1, 1]]), axis=axis, batch_dims=shared)
            for axis, shared in ((2, 0), (1, 1), (2, 1))
        ],
        IMAGE,
    ),
    "gather_nd": (
        lambda x: [
            tf.gather_nd(x, data([[1, 2], [0, 5]])),
            tf.boolean_mask(x, x[..., 0] > 0),
            tf.where(x > 9),
        ],
        IMAGE,
    ),
    "scatter_nd": (lambda x: tf.scatter_nd(data([[1], [3], [1], [0]]), x, [5, 6]), M),
    "tensor_scatter": (
        lambda x, y: [
            getattr(tf, f"tensor_scatter_nd_{name}")(x, data([[1, 2], [3, 0]]), y)
            for name in ("update", "add", "sub", "max", "min")
        ],
        M,
        (2,),
    ),
    "partition": (lambda x: tf.dynamic_partition(x, data([1, 0, 1, 1]), 3), M),
    "unique": (lambda: list(tf.unique_with_counts(data([4, 1, 4, 7, 1, 4, 0]))),),
    "set_difference": (lambda: list(raw.ListDiff(x=data([4, 1, 5, 7]), y=data([1, 9, 7]))),),
    "confusion_matrix": (lambda: math.confusion_matrix(data([0, 2, 2]), data([1, 2, 2]), 3),),
    "segments": (
        lambda x: [
            getattr(math, f"segment_{name}")(x, data([0, 0, 2, 3]))
            for name in ("sum", "mean", "max", "min", "prod")
        ],
        M,
    ),
    "unsorted_segments": (
        lambda x: [
            getattr(math, f"unsorted_segment_{name}")(x, data([2, 0, 2, 3]), 5)
            for name in ("mean", "sqrt_n", "prod")
        ],
        M,
    ),
    "unsorted_extremes": (
        lambda x: [
            getattr(math, f"unsorted_segment_{name}")(x, data([1, 0, 1, 2]), 3)
            for name in ("max", "min")
        ],
        M,
    ),
    "sparse_segments": (
        lambda x: [
            getattr(tf.sparse, f"segment_{name}")(x, data([3, 0, 3, 1]), data([0, 0, 0, 2]))
            for name in ("sum", "mean", "sqrt_n")
        ],
        M,
    ),
    "sparse_embedding": (
        lambda x: nn.embedding_lookup_sparse(x, sparse(data([3, 1, 1, 0])), None),
        M,
    ),
    "sparse_matrix": (
        lambda x, y: [tf.sparse.sparse_dense_matmul(sparse(x), y), tf.sparse.to_dense(sparse(x))],
        (4,),
        M,
    ),
    "batch_matmul": (
        lambda x, y: [tf.matmul(x, y, adjoint_b=True), tf.matmul(x, y[0], transpose_b=True)],
        (2, 1, 3, 4),
        (5, 6, 4),
    ),
    "einsum": (
        lambda x, y: [
            tf.einsum(text, x, y) for text in ("abc,cd->dab", "...c,cd->...d", "abc,ed->ad")
        ],
        (2, 3, 4),
        (4, 5),
    ),
    "einsum_diagonal": (
        lambda x: [tf.einsum("aii->ia", x), tf.einsum("aij,ajk->aki", x, x)],
        (2, 3, 3),
    ),
    "cholesky": (lambda x: linalg.cholesky(positive_definite(x)), (2, 4, 4)),
    "failed_cholesky": (lambda: linalg.cholesky(data([[1, 2], [2, 1]], "float32"))[:, 0],),
    "solve": (
        lambda x, y: [
            linalg.solve(positive_definite(x) + x, y, True),
            linalg.inv(positive_definite(x)),
        ],
        (4, 4),
        M,
    ),
    "triangular_solve": (
        lambda x, y: [
            linalg.triangular_solve(x + 5 * tf.eye(4), y, lower, adjoint)
            for lower, adjoint in ((True, False), (False, True))
        ],
        (4, 4),
        M,
    ),
    "determinant": (
        lambda x: [linalg.det(x), linalg.slogdet(x)[1], linalg.logdet(positive_definite(x))],
        (2, 4, 4),
    ),
    "eigh": (
        lambda x: [*linalg.eigh(positive_definite(x)), linalg.eigvalsh(positive_definite(x))],
        (2, 4, 4),
    ),
    "svd": (lambda x: [*linalg.svd(x), linalg.svd(x, compute_uv=False), linalg.pinv(x)], M),
    "qr": (lambda x: list(linalg.qr(x)), (6, 4)),
    "conv2d": (
        lambda x, w: [
            nn.conv2d(x, w, 2, "SAME"),
            nn.conv2d(x, w, 1, [[0, 0], [1, 0], [2, 1], [0, 0]]),
        ],
        IMAGE,
        (3, 2, 4, 5),
    ),
    "dilated_conv": (
        lambda x, w: nn.convolution(x, w, 1, "SAME", dilations=2),
        IMAGE,
        (3, 2, 4, 5),
    ),
    "conv1d": (lambda x, w: nn.conv1d(x, w, 2, "VALID"), (2, 9, 3), (3, 3, 4)),
    "conv3d": (lambda x, w: nn.conv3d(x, w, [1, 1, 2, 1, 1], "SAME"), VOLUME, (2, 3, 2, 2, 3)),
    "conv_transpose": (
        lambda x, w: nn.conv2d_transpose(x, w, [2, 12, 14, 3], 2),
        IMAGE,
        (3, 3, 3, 4),
    ),
    "depthwise": (
        lambda x, w: nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"),
        IMAGE,
        (3, 3, 4, 2),
    ),
    "max_pool": (
        lambda x: [nn.max_pool2d(x, 3, 2, "SAME"), nn.max_pool2d(nn.relu(x), 2, 2, "VALID")],
        IMAGE,
    ),
    "padded_avg_pool": (lambda x: nn.avg_pool2d(x, 3, 2, "SAME"), IMAGE),
    "pool3d": (lambda x: [nn.max_pool3d(x, 2, 2, "SAME"), nn.avg_pool3d(x, 2, 2, "SAME")], VOLUME),
    "batch_norm": (
        lambda x, a, b: list(tf.compat.v1.nn.fused_batch_norm(x, a, b)),
        IMAGE,
        (4,),
        (4,),
    ),
    "frozen_batch_norm": (
        lambda x, a, b: tf.compat.v1.nn.fused_batch_norm(x, a, b, b, a * a, is_training=False)[0],
        IMAGE,
        (4,),
        (4,),
    ),
    "local_response_norm": (lambda x: nn.local_response_normalization(x, 1, 2.0, 0.3, 0.75), IMAGE),
    "resize": (
        lambda x: [
            tf.image.resize(x, size, method)
            for size in ([9, 4], [12, 14])
            for method in ("bilinear", "nearest")
        ],
        IMAGE,
    ),
    "resize_corners": (lambda x: tf.compat.v1.image.resize_bilinear(x, [4, 9], True), IMAGE),
    "ssim": (lambda x, y: tf.image.ssim(tf.sigmoid(x), tf.sigmoid(y), 1.0, 3), IMAGE, IMAGE),
    "edges": (lambda x: [tf.image.sobel_edges(x), tf.image.total_variation(x)], IMAGE),
    "fft": (
        lambda x: [f(complex_of(x)) for f in (tf.signal.fft, tf.signal.ifft, tf.signal.fft2d)],
        M,
    ),
    "rfft": (
        lambda x: [
            tf.signal.irfft(tf.signal.rfft(x, [8]) * 2, [8]),
            tf.signal.irfft2d(tf.signal.rfft2d(x)),
        ],
        M,
    ),
    "spectrogram": (lambda x: [tf.abs(tf.signal.stft(x, 8, 4)), tf.signal.dct(x)], (2, 20)),
    "ctc": (lambda x: ctc(x, [[1, 2, 2], [3, 0, 0]], [6, 4]), (6, 2, 4)),
    "infeasible_ctc": (lambda x: ctc(x, [[2, 2, 2], [3, 1, 0]], [4, 4]), (4, 2, 4)),
    "random": (
        lambda x: [
            nn.dropout(x, 0.5),
            x + tf.random.stateless_normal(M, [1, 2]),
            tf.random.categorical(x, 2),
        ],
        M,
    ),
    "tensor_array": (in_function(tensor_array), M),
    "split_tensor_array": (in_function(split_array), M),
    "scan": (in_function(lambda x: tf.scan(lambda total, row: tf.tanh(total + row), x)), M),
    "map_fn": (in_function(lambda x: tf.map_fn(lambda row: row * tf.reduce_sum(x), x)), M),
    "case": (
        in_function(
            lambda x: tf.switch_case(tf.cast(x[0] * 0, tf.int32) + 1, [lambda: x, lambda: x * x])
        ),
        V,
    ),
}

# These have no gradient, or none that TensorFlow computes on the CPU.
FORWARD_ONLY = {
    "bincount": (
        lambda x: [
            math.bincount(data([1, 1, 3, 7]), maxlength=5),
            math.bincount(data([[0, 2], [2, 2]]), axis=-1),
            math.bincount(data([1, 1, 0, 2]), x),
        ],
        (4,),
    ),
    "digamma": (lambda x: math.digamma(x * x + 1), V),
    "lu": (lambda x: list(linalg.lu(x)), (4, 4)),
    "grouped_conv": (lambda x, w: nn.conv2d(x, w, 1, "SAME"), IMAGE, (3, 3, 2, 6)),
    "patches": (
        lambda x: tf.image.extract_patches(x, [1, 2, 3, 1], [1, 2, 1, 1], [1, 1, 2, 1], "SAME"),
        IMAGE,
    ),
    "colour": (
        lambda x: [
            tf.image.adjust_contrast(x, 1.5),
            tf.image.hsv_to_rgb(tf.image.rgb_to_hsv(tf.sigmoid(x))),
        ],
        (2, 3, 4, 3),
    ),
    "assign": (
        lambda x, y: [
            assigned(x, lambda v: v.assign_sub(y)),
            assigned(x, lambda v: v[1:3, ::2].assign(y[:2, :3])),
        ],
        M,
        M,
    ),
    "scatter_rows": (
        lambda x, y: [
            assigned(
                x,
                lambda v, name=name: getattr(v, f"scatter_{name}")(
                    tf.IndexedSlices(y, data([3, 1]))
                ),
            )
            for name in ("update", "add", "sub", "mul", "max")
        ],
        M,
        (2, 6),
    ),
    "scatter_elements": (
        lambda x, y: assigned(x, lambda v: v.scatter_nd_add(data([[3, 1], [3, 1]]), y)),
        M,
        (2,),
    ),
    "gradient_descent": (applied("ResourceApplyGradientDescent", 1, 0.1, None), M, M),
    "momentum": (applied("ResourceApplyMomentum", 2, 0.1, None, 0.9, use_nesterov=True), M, M),
    "keras_momentum": (applied("ResourceApplyKerasMomentum", 2, 0.1, None, 0.9), M, M),
    "adagrad": (applied("ResourceApplyAdagradV2", 2, 0.1, 1e-7, None), M, M),
    "rms_prop": (applied("ResourceApplyRMSProp", 3, 0.1, 0.9, 0.5, 1e-7, None), M, M),
    "adam": (applied("ResourceApplyAdam", 3, 0.81, 0.98, 0.1, 0.9, 0.99, 1e-7, None), M, M),
}
